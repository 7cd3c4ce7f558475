"""Drives an interim test schedule as a live call does."""

from earmark_core.arrays import Floats
from earmark_core.decision.sequential import InterimTest, TextDependentSchedule, TextIndependentSchedule
from earmark_core.features.utterance import RATE_HZ


def collect_interim_tests(
    schedule: TextDependentSchedule | TextIndependentSchedule, samples: Floats, chunk_samples: int = RATE_HZ // 4
) -> list[InterimTest]:
    """Return the interim tests of a call that sends `samples` and ends."""
    tests = []
    for start in range(0, len(samples), chunk_samples):
        schedule.add_samples(samples[start : start + chunk_samples])
        if schedule.is_due:
            tests.append(schedule.poll_interim_test(ended=False))
    return list(filter(None, [*tests, schedule.poll_interim_test(ended=True)]))
