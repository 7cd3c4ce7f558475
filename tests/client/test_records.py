"""An analyst's use of real decisions, through both clients and the command line."""

import csv
import io
import itertools
import json
import uuid

import pytest
from typer.testing import CliRunner

from earmark.cli.main import cli
from earmark_client import Client, ServiceError
from tests.client.audio import ALTO, MEZZO, PCM_OPTIONS, decode_to_pcm


@pytest.fixture(scope="module")
def decisions(service):
    """A group, an analyst's key, and the results of an accepted upload, a rejected one and two live calls."""
    group = uuid.uuid4().hex
    with Client(service.url, service.key) as client:
        client.put_group(group, classifiers=[], replays="flag", synthetic_speech="off", false_match_rate=0.3)
        client.enrol(group, "alto", ALTO[:2], wait=True)
        frames = [decode_to_pcm(ALTO[:2])]
        results = [
            client.verify(group, "alto", ALTO[0], reference="=1+1"),
            client.verify(group, "alto", MEZZO[0], false_match_rate=1e-6),
            list(client.stream(group, frames, speaker="alto", **PCM_OPTIONS))[-1],
            list(client.stream(group, frames, speaker="absent", **PCM_OPTIONS))[-1],
        ]
        key = client.create_key({"name": "risk", "scopes": ["analyst"], "groups": [group]})["key"]
    return group, key, results


def test_records_match_their_results(create_client, service, decisions):
    group, key, results = decisions
    analyst = create_client(service.url, key)
    records = [analyst.get_answer(group, result["id"]) for result in results]
    assert [record["decision"] == "match" for record in records] == [True, False, True, False]
    assert [record["claimed_speaker"] for record in records] == ["alto", "alto", "alto", None]
    assert all(record["verification"] for record in records)
    for record in records[:3]:
        assert (record["score"] >= record["score_threshold"]) == (record["decision"] == "match")
    for record, result in zip(records[:2], results, strict=False):
        for field in ("quality", "replay", "synthetic", "several_voices", "watchlists"):
            assert record[field] == result[field]
        assert record["probability"] == result["candidates"][0]["probability"]
    assert list(analyst.list_answers(group, superseded=False)) == records[::-1]


def test_analyst_marks_summarizes_and_exports(create_client, service, decisions):
    group, key, results = decisions
    analyst = create_client(service.url, key)
    assert analyst.mark_answer(group, results[0]["id"], "fraud")["mark"] == "fraud"
    counts = analyst.summarize_answers(group, since="2020-01-01")["verifications"]
    assert (counts["answers"], counts["acceptance_rate"], counts["false_accepts"]) == (4, 0.5, 1)
    analyst.export_answers(group, output := io.BytesIO(), mark="fraud")
    (row,) = csv.DictReader(io.StringIO(output.getvalue().decode("utf-8-sig")))
    assert (row["id"], row["reference"]) == (results[0]["id"], "'=1+1")
    analyst.unmark_answer(group, results[0]["id"])
    assert list(analyst.list_answers(group, mark="fraud")) == []

    for filters in ({"since": "2030-01-02", "until": "2030-01-01"}, {"decision": "accepted"}, {"since": "yesterday"}):
        with pytest.raises(ServiceError) as exc_info:
            analyst.export_answers(group, output := io.BytesIO(), **filters)
        assert (exc_info.value.code, output.getvalue()) == ("invalid_request", b"")


def test_commands(service, decisions, tmp_path):
    group, key, results = decisions

    def run_command(*arguments):
        environment = {"EARMARK_URL": service.url, "EARMARK_API_KEY": key, "EARMARK_GROUP": group}
        return CliRunner().invoke(cli, ["records", *arguments], env=environment, catch_exceptions=False).stdout

    run_command("mark", results[1]["id"], "genuine")
    assert json.loads(run_command("show", results[1]["id"]))["mark"] == "genuine"
    (line,) = run_command("list", "--mark", "genuine", "--no-watchlist-hit").splitlines()
    assert line.startswith(results[1]["id"])
    assert json.loads(run_command("list", "--json", "--limit", "1"))["id"] == results[3]["id"]
    assert json.loads(run_command("summary", "--json"))["total"]["false_rejects"] == 1
    assert "50.0%" in run_command("summary")
    run_command("list", "--operation", "verify", "--csv", str(tmp_path / "answers.csv"))
    assert [len(path.read_bytes().splitlines()) for path in tmp_path.iterdir()] == [3]
    run_command("mark", results[1]["id"], "none")
    assert run_command("list", "--mark", "genuine") == ""


def test_score_threshold_separates_the_decisions_at_every_rate(service):
    group, outcomes = uuid.uuid4().hex, set()
    with Client(service.url, service.key) as client:
        client.put_group(group, classifiers=[], synthetic_speech="off")
        client.enrol(group, "alto", ALTO[:2], wait=True)
        for path, rate in itertools.product([ALTO[2], MEZZO[0]], [0.5, 0.05, 0.001, 1e-6]):
            client.verify(group, "alto", path, false_match_rate=rate, evaluation=True)
        for record in client.list_answers(group):
            outcomes.add((record["decision"] == "match", record["score"] >= record["score_threshold"]))
    assert outcomes == {(True, True), (False, False)}
