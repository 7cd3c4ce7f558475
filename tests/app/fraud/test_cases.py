"""A repeat fraudster on real calls, from the failed verifications to a watchlist hit."""

import json

import pytest
from standardwebhooks import Webhook
from typer.testing import CliRunner

from earmark.cli.main import cli
from earmark_client import Client, ServiceError
from tests.client.audio import PCM_OPTIONS, decode_to_pcm
from tests.harness.fleet import wait_until

ACCOUNTS = {"ana": "ls1272", "ben": "ls1462", "cho": "ls1673"}


def test_repeat_fraudster_becomes_a_case_and_then_a_watchlist_hit(neural, new_group, shared, calls, webhook_server):
    url, admin_key = str(neural.base_url), neural.headers["Authorization"].removeprefix("Bearer ")
    fraud_calls = sorted((shared / "speech/bank/other-day/hv06").iterdir())
    other_call = min((shared / "speech/bank/other-day/hv09").iterdir())
    watchlist = new_group(neural)
    group = new_group(neural, watchlists=[watchlist.name], min_speech_seconds=0)
    clips = {name: sorted((calls / "enrol" / voice).iterdir()) for name, voice in ACCOUNTS.items()}
    for name in ACCOUNTS:
        group.enroll_speaker(name, clips[name][0])
    group.wait_until_trained()
    analyst_key = neural.post("/v1/keys", json={"name": "risk", "scopes": ["analyst"]}).json()["key"]

    def run_command(*arguments):
        environment = {"EARMARK_URL": url, "EARMARK_API_KEY": analyst_key, "EARMARK_GROUP": group.name}
        result = CliRunner().invoke(cli, ["cases", *map(str, arguments)], env=environment, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    with Client(url, admin_key) as admin, Client(url, analyst_key) as analyst:
        admin.verify(group.name, "ana", other_call)
        assert list(analyst.failed_calls(group.name)) == [], "nothing is retained by default"

        admin.put_group(group.name, failed_call_days=30)
        secret = admin.set_webhook(group.name, f"http://127.0.0.1:{webhook_server.server_port}")
        assert admin.verify(group.name, "ana", clips["ana"][2])["decision"] == "match"
        assert admin.verify(group.name, "ana", clips["ana"][0])["reason"] == "replay"
        admin.verify(group.name, "cho", other_call, evaluation=True)
        answers = [admin.verify(group.name, "ben", other_call) for _ in range(2)]  # the second is a retry
        answers += [admin.verify(group.name, "ana", fraud_calls[0], reference="first")]
        answers += [admin.verify(group.name, "ben", fraud_calls[1])]
        *_, live_answer = admin.stream(group.name, [decode_to_pcm(fraud_calls[2:3])], speaker="cho", **PCM_OPTIONS)
        assert [call["answer_id"] for call in analyst.failed_calls(group.name)] == [
            answer["id"] for answer in (live_answer, answers[3], answers[2], answers[0])
        ]

        wait_until(lambda: [case["accounts"] for case in analyst.cases(group.name)] == [3])
        case = json.loads(run_command("show", run_command("list").split()[0], "--json"))
        assert [voiceprint["speaker"] for voiceprint in case["voiceprints"]] == ["cho", "ben", "ana"]
        assert (
            admin.request("GET", f"{group.url}/answers/{case['voiceprints'][2]['answer_id']}")["reference"] == "first"
        )
        event = {"type": None}
        while event["type"] != "case.opened":
            payload, headers = webhook_server.deliveries.get(timeout=60)
            event = Webhook(secret).verify(payload, dict(headers))
        assert event["data"]["id"] == case["id"]
        admin.delete_webhook(group.name)

        result = json.loads(run_command("search", fraud_calls[3], "--json"))
        assert {match["id"] for match in result["matches"]} == {each["id"] for each in case["voiceprints"]}
        assert analyst.search_similar_calls(group.name, answers[0]["id"])["matches"] == []

        assert "confirmed" in run_command("mark", case["id"], "confirmed")
        run_command("watch", case["id"], "--name", "mallory")
        statuses = [admin.identify(group.name, call)["watchlists"][0] for call in (fraud_calls[-1], other_call)]
        assert [(each["status"], each["speaker"]) for each in statuses] == [("hit", "mallory"), ("clear", None)]
        *_, live_answer = admin.stream(group.name, [decode_to_pcm(fraud_calls[4:5])], **PCM_OPTIONS)
        assert live_answer["watchlists"][0]["status"] == "hit"
        with pytest.raises(ServiceError, match="admin"):
            analyst.erase_listed_voice(watchlist.name, "mallory")
        admin.erase_listed_voice(watchlist.name, "mallory")
        assert admin.identify(group.name, fraud_calls[-1])["watchlists"][0]["status"] == "clear"

        duplicate = admin.enrol(group.name, "dan", clips["ben"][1:3])
        wait_until(lambda: list(analyst.cases(group.name, speaker="dan")))
        (case,) = analyst.cases(group.name, status="open")
        assert (case["accounts"], case["calls"], case["enrollments"]) == (2, 0, 2)
        for recording in duplicate["recordings"]:
            admin.erase_recording(group.name, "dan", recording["id"])
        assert list(analyst.cases(group.name, status="open")) == []
    group.delete().raise_for_status()
