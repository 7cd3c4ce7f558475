"""Fraud cases: errors on real voices that the link models were not fitted on, and the time of a voice search."""

import argparse
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from sqlalchemy import select, text

from benchmarks.measurement import describe_machine
from benchmarks.reporting import format_table, publish_results
from earmark.access.principals import Principal
from earmark.base.ids import Id
from earmark.base.settings import Settings
from earmark.db.tables.fraud import RetainedVoiceprint
from earmark.engines.link_models import LINK_MODELS
from earmark.engines.networks import read_current_digests
from earmark.fraud.voiceprints import compute_voiceprint, get_extractor
from earmark.groups.service import delete_group
from earmark.state.app_state import AppState, create_app_state
from earmark_core.arrays import Floats, Ints, l2_normalize
from earmark_core.decision.linking import Voiceprints, search_voiceprints
from tests.harness.corpus import NEURAL_SETTINGS
from tests.harness.deployment import open_app_state, start_deployment, start_temporary_postgres
from tests.harness.failed_calls import CallSource, iter_call_sources, link_all_voiceprints, store_failed_calls

GROUP = "customers"
N_CALLS, N_FRAUDSTERS, CALLS_PER_RUN = 1000, 10, 50
MIN_ACCOUNTS, MAX_ACCOUNTS = 3, 5
SEARCH_RATES, GALLERY_SIZES = (0.1, 0.01, 0.001), (10, 100, None)
WATCHLIST_RATE = 0.01
FRAUD_SUBSETS = {"Any": ("bank", "calls"), "Not `mobile`": ("bank", "calls/landline")}


@dataclass(frozen=True)
class Corpus:
    sources: Sequence[CallSource]
    voiceprints: Voiceprints

    def draw_calls_by_voice(self, rng: np.random.Generator, subsets: tuple[str, ...] = ("",)) -> list[Ints]:
        """Return each voice's rows, shuffled. Of a call's `landline` and `mobile` versions, only one is kept."""
        rows_by_voice: dict[str, dict[str, int]] = defaultdict(dict)
        for index in rng.permutation(len(self.sources)).tolist():
            if (source := self.sources[index]).subset.startswith(subsets):
                rows_by_voice[source.voice].setdefault(source.path.name, index)
        voices = [np.array([*rows.values()]) for rows in rows_by_voice.values()]
        return [voices[index] for index in rng.permutation(len(voices))]


def read_networks(state: AppState) -> dict[str, str]:
    with state.database.read() as session:
        return {name: f"{name}:{digest}" for name, digest in read_current_digests(session).items()}


def embed_corpus(state: AppState, step: int) -> dict[str, Corpus]:
    extractors = {name: get_extractor(state, network) for name, network in read_networks(state).items()}
    sources, seconds, embeddings = [], [], defaultdict(list)
    for source in [source for source in iter_call_sources() if not source.is_fitting_voice][::step]:
        if (utterance := source.load_utterance()).seconds >= 0.5:
            sources.append(source)
            seconds.append(utterance.seconds)
            for name, extractor in extractors.items():
                embeddings[name].append(compute_voiceprint(utterance, extractor))
    return {name: Corpus(sources, Voiceprints(np.array(rows), np.array(seconds))) for name, rows in embeddings.items()}


def draw_stream(
    corpus: Corpus, fraud_subsets: tuple[str, ...], rng: np.random.Generator
) -> tuple[list[tuple[str, int]], set[str]]:
    """Return the claimed account and the row of each failed call, and the fraudsters' voices.

    Every other voice claims one account. Those that have several recordings fail on it repeatedly.
    """
    voices = corpus.draw_calls_by_voice(rng, fraud_subsets)
    fraudsters = [rows for rows in voices if len(rows) >= MIN_ACCOUNTS][:N_FRAUDSTERS]
    fraud_voices = {corpus.sources[rows[0]].voice for rows in fraudsters}
    rows_by_voice = defaultdict(list)
    for row in rng.permutation(len(corpus.sources)).tolist():
        rows_by_voice[corpus.sources[row].voice].append(row)
    others = [rows for voice, rows in rows_by_voice.items() if voice not in fraud_voices]
    calls = [
        (f"account-{account}", int(row))
        for rows in fraudsters
        for account, row in zip(
            rng.permutation(len(others)), rows[: rng.integers(MIN_ACCOUNTS, MAX_ACCOUNTS + 1)], strict=False
        )
    ]
    other_calls = sorted((rank, account, row) for account, rows in enumerate(others) for rank, row in enumerate(rows))
    calls += [(f"account-{account}", row) for _, account, row in other_calls[: N_CALLS - len(calls)]]
    return [calls[index] for index in rng.permutation(len(calls))], fraud_voices


def link_stream(
    state: AppState, network: str, corpus: Corpus, fraud_subsets: tuple[str, ...], rng: np.random.Generator
) -> Counter[str]:
    """Store the calls in order of arrival, run the worker's task after every `CALLS_PER_RUN`, and count its errors."""
    calls, fraud_voices = draw_stream(corpus, fraud_subsets, rng)
    voiceprints = corpus.voiceprints
    voices_by_id: dict[Id, str] = {}
    for start in range(0, len(calls), CALLS_PER_RUN):
        batch = calls[start : start + CALLS_PER_RUN]
        values = [(account, voiceprints.embeddings[row], float(voiceprints.seconds[row])) for account, row in batch]
        call_ids = store_failed_calls(state, GROUP, network, values)
        voices_by_id |= {key: corpus.sources[row].voice for key, (_, row) in zip(call_ids, batch, strict=True)}
        link_all_voiceprints(state)
    cases: dict[object, Counter[str]] = defaultdict(Counter)
    with state.database.read() as session:
        for row in session.scalars(select(RetainedVoiceprint).where(RetainedVoiceprint.case_id.is_not(None))):
            cases[row.case_id][voices_by_id[row.id]] += 1
    delete_group(state, Principal(), GROUP)
    # A call is rightly linked if its voice is a fraudster's, has another call in the case, and is the most frequent.
    majorities = [voices.most_common(1)[0] for voices in cases.values()]
    found = [(voice, count) for voice, count in majorities if count > 1 and voice in fraud_voices]
    return Counter(
        calls=len(calls),
        found=len({voice for voice, _ in found}),
        found_on_three=len({voice for voice, count in found if count >= MIN_ACCOUNTS}),
        linked=sum(voices.total() for voices in cases.values()),
        right=sum(count for _, count in found),
    )


def summarize_streams(streams: Sequence[Counter[str]]) -> list[str]:
    total = sum(streams, Counter[str]())
    found = [stream["found"] for stream in streams]
    return [
        f"{statistics.mean(found):.1f} ({min(found)} to {max(found)})",
        f"{total['found_on_three'] / len(streams):.1f}",
        f"{100 * total['right'] / max(total['linked'], 1):.1f} "
        f"({min(100 * stream['right'] / max(stream['linked'], 1) for stream in streams):.0f})",
        f"{100 * (total['linked'] - total['right']) / total['calls']:.2f}",
    ]


def measure_false_searches(name: str, corpus: Corpus, size: int | None, rng: np.random.Generator) -> list[object]:
    """Search for every voice in a gallery of `size` voices that does not contain it."""
    rows = np.array([rows[0] for rows in corpus.draw_calls_by_voice(rng)])
    p_values = []
    for gallery_rows in np.array_split(rows, max(1, len(rows) // (size or len(rows)))):
        gallery = corpus.voiceprints.select_rows(gallery_rows)
        for index, (probe, seconds) in enumerate(zip(gallery.embeddings, gallery.seconds, strict=True)):
            matches = search_voiceprints(LINK_MODELS[name], probe, seconds, gallery, max(SEARCH_RATES), index)
            p_values.append(matches.p_values.min(initial=1))
    return [f"`{name}`", size or len(rows), *(100 * float(np.mean(np.array(p_values) <= r)) for r in SEARCH_RATES)]


def measure_listed_hits(name: str, corpus: Corpus, rng: np.random.Generator) -> list[object]:
    """List `MIN_ACCOUNTS` calls of each repeated voice alone, and screen its other calls and other repeated voices."""
    voices = [rows for rows in corpus.draw_calls_by_voice(rng) if len(rows) >= MIN_ACCOUNTS]
    embeddings, seconds = corpus.voiceprints.embeddings, corpus.voiceprints.seconds
    hits = defaultdict(list)
    for rows in voices:
        listed = corpus.voiceprints.select_rows(rows[:MIN_ACCOUNTS])
        trials = [
            (corpus.sources[row].subset.replace("bank/enrol", "bank/other-day"), row) for row in rows[MIN_ACCOUNTS:]
        ]
        for label, row in trials + [("other", other[0]) for other in voices if other is not rows]:
            matches = search_voiceprints(LINK_MODELS[name], embeddings[row], seconds[row], listed, WATCHLIST_RATE)
            hits[label].append(len(matches.indices) > 0)
    labels = ("bank/other-day", "calls/landline", "calls/mobile", "other")
    return [f"`{name}`", *(100 * sum(hits[label]) / max(len(hits[label]), 1) for label in labels)]


def publish_accuracy(state: AppState, corpora: dict[str, Corpus], n_streams: int) -> None:
    rng, networks = np.random.default_rng(0), read_networks(state)
    stream_rows = []
    for name, corpus in corpora.items():
        for label, subsets in FRAUD_SUBSETS.items():
            streams = [link_stream(state, networks[name], corpus, subsets, rng) for _ in range(n_streams)]
            stream_rows.append([f"`{name}`", label, *summarize_streams(streams)])
    header = [
        "Network",
        "Fraudsters' channels",
        "Found, of 10",
        "Found on 3 accounts",
        "Precision, % (worst)",
        "Falsely linked, % of calls",
    ]
    publish_results("case-linking", format_table(header, stream_rows))
    rows = [measure_false_searches(name, each, size, rng) for name, each in corpora.items() for size in GALLERY_SIZES]
    publish_results(
        "case-rates", format_table(["Network", "Voices", *(f"At {rate:.1%}" for rate in SEARCH_RATES)], rows)
    )
    rows = [measure_listed_hits(name, corpus, rng) for name, corpus in corpora.items()]
    publish_results("case-hits", format_table(["Network", "`bank`", "`landline`", "`mobile`", "Other voices"], rows))


def draw_voiceprints(rng: np.random.Generator, count: int, n_dimensions: int) -> Floats:
    """Draw voiceprints whose cosines have the mean and standard deviation of real impostors', 0.33 and about 0.1."""
    scales = l2_normalize(np.exp(-np.arange(n_dimensions) / 50))
    return l2_normalize(rng.normal(size=(count, n_dimensions)) * scales + 0.7 * np.eye(n_dimensions)[-1])


def publish_speed(n_calls: int, settings: dict[str, str]) -> None:
    rng = np.random.default_rng(0)
    source = next(source for source in iter_call_sources() if source.subset == "bank/other-day")
    with start_temporary_postgres() as postgres, start_deployment(postgres, settings) as deployment:
        state = open_app_state(deployment)
        network = next(iter(read_networks(state).values()))
        voiceprint = compute_voiceprint(source.load_utterance(), get_extractor(state, network))

        def store_calls(voiceprints: Floats, **values: object) -> None:
            calls = [(f"account-{index % 5000}", row, 5.0) for index, row in enumerate(voiceprints)]
            store_failed_calls(state, GROUP, network, calls, **values)

        store_calls(draw_voiceprints(rng, n_calls, len(voiceprint)), search_due_at=None)
        store_calls(l2_normalize(voiceprint + 0.02 * rng.normal(size=(5, len(voiceprint)))), search_due_at=None)
        with state.database.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            connection.execute(text("VACUUM ANALYZE"))
        search_times = []
        with deployment.create_http_client() as http:
            for _ in range(11):
                start_time = time.perf_counter()
                response = http.post(f"/v1/groups/{GROUP}/voice-search", files={"audio": source.path.read_bytes()})
                search_times.append(time.perf_counter() - start_time)
                assert len(response.raise_for_status().json()["matches"]) >= 5
                store_calls(draw_voiceprints(rng, 10, len(voiceprint)), search_due_at=None)
            start_time = time.perf_counter()
            store_calls(draw_voiceprints(rng, n_new_calls := n_calls // 100, len(voiceprint)))
            while http.get(f"/v1/groups/{GROUP}/failed-calls", params={"limit": 1}).json()["pending"]:
                time.sleep(0.2)
            calls_per_second = n_new_calls / (time.perf_counter() - start_time)
        state.database.dispose_engines()
    header = ["Retained calls", "Search, median s", "Slowest, s", "With a cold index, s", "Calls linked a second"]
    times = (statistics.median(search_times[1:]), max(search_times[1:]), search_times[0])
    table = format_table(header, [[f"{n_calls:,}", *(f"{seconds:.2f}" for seconds in times), round(calls_per_second)]])
    publish_results("case-speed", f"{table}\n\nOn {describe_machine()}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["accuracy", "speed"])
    parser.add_argument("--streams", type=int, default=5)
    parser.add_argument("--step", type=int, default=1, help="use every STEP-th recording")
    parser.add_argument("--calls", type=int, default=100_000, help="the retained calls of the timed search")
    parser.add_argument("--builtin", action="store_true", help="run without the pretrained model")
    arguments = parser.parse_args()
    settings = {"EMBEDDING_MODEL": "none"} if arguments.builtin else NEURAL_SETTINGS
    if arguments.only != "speed":
        with tempfile.TemporaryDirectory() as directory:
            model = settings["EMBEDDING_MODEL"]
            state = create_app_state(Settings(data_dir=Path(directory), database_url=None, embedding_model=model))
            publish_accuracy(state, embed_corpus(state, arguments.step), arguments.streams)
    if arguments.only != "accuracy":
        publish_speed(arguments.calls, settings)


if __name__ == "__main__":
    main()
