"""Short runs of `python -m benchmarks.fuzz`."""

import pytest

from tests.harness.fuzz import (
    run_schemathesis,
    send_decompression_bomb,
    send_mutated_audio,
    send_mutated_calls,
    send_unbounded_upload,
    start_fuzz_target,
)


@pytest.fixture(scope="module")
def deployment(postgres):
    with start_fuzz_target(postgres) as deployment:
        yield deployment


def test_mutated_audio_causes_no_server_error(deployment):
    stats = send_mutated_audio(deployment, 100, seed=0)
    assert stats.count_status_class(2) > 0
    assert stats.count_status_class(4) > 0
    assert stats.count_status_class(5) == 0


def test_mutated_live_calls_cause_no_server_error(deployment):
    stats = send_mutated_calls(deployment, 20, seed=0)
    assert stats.count_status_class(2) > 0
    assert stats.count_status_class(4) > 0
    assert stats.count_status_class(5) == 0


def test_oversized_audio_is_rejected(deployment):
    assert send_decompression_bomb(deployment).status_counts == {413: 2}
    assert send_unbounded_upload(deployment).status_counts == {413: 1}


def test_generated_requests_cause_no_server_error(deployment):
    stats = run_schemathesis(deployment, 3, seed=0, deep=True, phases="examples,fuzzing")
    assert stats.count_status_class(2) > 0
    assert stats.count_status_class(5) == 0
