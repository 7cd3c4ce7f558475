"""Fraud checks on new recordings: synthetic speech, the group's watchlists, and duplicates within a watchlist."""

from collections.abc import Sequence
from dataclasses import dataclass

from earmark.base.ids import Id
from earmark.base.metrics import FRAUD_DETECTIONS
from earmark.fraud.synthetic_speech import is_synthetic
from earmark.fraud.watchlists import is_watchlist, search_watchlist
from earmark.groups.service import resolve_synthetic_speech_policy
from earmark.schemas.groups import GroupSettings
from earmark.schemas.speakers import Flag
from earmark.state.app_state import AppState
from earmark.training.clips import select_checked_clips
from earmark_core.decision.joined_windows import join_windows
from earmark_core.decision.screening import ScreeningTest
from earmark_core.features.utterance import Utterance

WHOLE_UPLOAD_FRACTION = 0.8  # of a watchlist's rate; the tests of the single recordings share the rest
WATCHLIST_FLAGS: dict[str, Flag] = {"hit": "on_watchlist", "unchecked": "watchlist_unchecked"}


@dataclass(frozen=True)
class ScreeningResult:
    flags: list[Flag]
    is_held: bool
    is_duplicate: bool  # the group is a watchlist, and has this voice under another name
    duplicate_speaker_id: Id | None  # None for a voice that was listed from a case or a call


def screen_recordings(
    state: AppState, group_name: str, settings: GroupSettings, speaker_name: str, recordings: Sequence[Utterance]
) -> list[ScreeningResult]:
    """Return one result for each of `recordings`, which must be distinct.

    A watchlist's result applies to all of them, because they are of one speaker. Raise `StaleJobError` if a listed
    speaker is erased during the search.
    """
    is_listing = is_watchlist(state, group_name)
    tests = _plan_tests(recordings, settings) if settings.watchlists or is_listing else []
    statuses = {search_watchlist(state, name, tests)[0].status for name in dict.fromkeys(settings.watchlists)}
    watchlist_flags = [flag for status, flag in WATCHLIST_FLAGS.items() if status in statuses]
    is_duplicate, duplicate_id = False, None
    if is_listing:
        own_result, duplicate_id = search_watchlist(state, group_name, tests, excluded_name=speaker_name)
        is_duplicate = own_result.status == "hit" and own_result.speaker != speaker_name
    policy = resolve_synthetic_speech_policy(state, settings.synthetic_speech)
    detections = [policy != "off" and is_synthetic(state, recording) for recording in recordings]
    # A detected majority flags the whole upload: among a clone's many files, one could be missed.
    if sum(detections) > len(detections) / 2:
        detections = [True] * len(detections)
    for check, is_detected in {"synthetic_speech": any(detections), "watchlist": "hit" in statuses}.items():
        if is_detected:
            FRAUD_DETECTIONS.labels("enrol", check).inc()
    return [
        ScreeningResult(
            flags=[*watchlist_flags, "synthetic_speech"] if is_detected else watchlist_flags,
            is_held=bool(watchlist_flags) or (is_detected and policy == "refuse"),
            is_duplicate=is_duplicate,
            duplicate_speaker_id=duplicate_id,
        )
        for is_detected in detections
    ]


def _plan_tests(recordings: Sequence[Utterance], settings: GroupSettings) -> list[ScreeningTest]:
    """Test the whole upload first, and then each recording, on the clips that the quality checks have embedded."""
    clips = [select_checked_clips(recording, passphrase=settings.mode == "passphrase") for recording in recordings]
    whole_upload = join_windows([clip for recording_clips in clips for clip in recording_clips])
    if len(recordings) == 1:
        return [ScreeningTest(whole_upload, 1.0)]
    recording_fraction = (1 - WHOLE_UPLOAD_FRACTION) / len(recordings)
    return [
        ScreeningTest(whole_upload, WHOLE_UPLOAD_FRACTION),
        *(ScreeningTest(join_windows(recording_clips), recording_fraction, is_scan=True) for recording_clips in clips),
    ]
