"""Identification of a caller against the groups that serve as a group's watchlists."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import product

from sqlalchemy import select

from earmark.base.errors import ApiError, ErrorCode
from earmark.base.ids import Id
from earmark.db.queries import find_group
from earmark.db.tables.groups import Group
from earmark.fraud.listed_screening import check_with_listed_voices
from earmark.fraud.untrained_speakers import build_nearest_recognizer, load_untrained_speakers
from earmark.recognition.cache import get_current_snapshot
from earmark.recognition.loader import copy_without_speakers
from earmark.recognition.selection import get_text_independent_recognizer
from earmark.schemas.recognition import Answer, Watched
from earmark.state.app_state import AppState
from earmark_core.decision.recognizer import Recognizer
from earmark_core.decision.screening import ScreeningTest

MAX_SMALL_WATCHLIST_SIZE = 4
POOLED_RATE_FACTOR = 10


def check_watchlists(state: AppState, group: Group, tests: Sequence[ScreeningTest]) -> list[tuple[Watched, Id | None]]:
    """Return each watchlist's result over all of `tests`, with the speaker's ID for a hit."""
    return [
        check_with_listed_voices(state, watchlist_name, tests, _check_watchlist)
        for watchlist_name in dict.fromkeys(group.settings.get("watchlists", []))
    ]


def search_watchlist(
    state: AppState, watchlist_name: str, tests: Sequence[ScreeningTest], *, excluded_name: str | None = None
) -> tuple[Watched, Id | None]:
    """Check one watchlist including its untrained speakers, which is too slow for a call.

    The first of `tests` has all of the speech. `excluded_name` is never a hit. Raise `StaleJobError` if a speaker is
    erased during the search.
    """
    return check_with_listed_voices(
        state, watchlist_name, tests, partial(_search_speakers, excluded_name=excluded_name)
    )


def _search_speakers(
    state: AppState, watchlist_name: str, tests: Sequence[ScreeningTest], excluded_name: str | None
) -> tuple[Watched, Id | None]:
    with state.database.read() as session:  # before the models, so that no speaker is missing from both searches
        watchlist = find_group(session, watchlist_name)
    result, speaker_id = _check_watchlist(state, watchlist_name, tests, excluded_name)
    is_untrained = result.cause == ErrorCode.NOT_TRAINED
    if not watchlist or speaker_id or (result.status == "unchecked" and not is_untrained):
        return result, speaker_id
    speakers = load_untrained_speakers(state, watchlist, 0 if is_untrained else watchlist.trained_revision)
    if speakers is None:
        return Watched(watchlist=watchlist_name, status="unchecked", cause=ErrorCode.NOT_TRAINED), None
    if speakers := [speaker for speaker in speakers if speaker.name != excluded_name]:
        nearest, recognizer = build_nearest_recognizer(state, speakers, tests[0].speech)
        rate = watchlist.settings["false_match_rate"] / watchlist.n_speakers
        trials = product(tests, adapt_recognizer(recognizer, 1))
        if any(each.decide_identity(test.speech, test.alpha_fraction * rate).is_in_gallery for test, each in trials):
            return Watched(watchlist=watchlist_name, status="hit", speaker=nearest.name), nearest.id
    return Watched(watchlist=watchlist_name, status="clear") if is_untrained else result, None


def is_watchlist(state: AppState, group_name: str) -> bool:
    """Return whether any group has `group_name` in its `watchlists`."""
    watchlists = Group.settings["watchlists"]
    with state.database.read() as session:
        return any(
            group_name in names for names in session.scalars(select(watchlists).where(watchlists.as_string() != "[]"))
        )


def merge_watchlist_results[ResultT: Answer](
    result: ResultT, watchlist_results: list[Watched], *, is_live: bool = False
) -> ResultT:
    """Return `result` with `watchlists` set.

    A hit or an unchecked watchlist makes a match inconclusive, to protect clients that read only `decision`. A hit also
    replaces an upload's reason `voice_changed` or `several_voices`. On a live call, `voice_changed` is final.
    """
    if not watchlist_results:
        return result
    statuses = {watchlist_result.status for watchlist_result in watchlist_results}
    is_match = result.decision == "match"
    has_voice_reason = not is_live and result.reason in ("voice_changed", "several_voices")
    overrides = {}
    if "hit" in statuses and (is_match or has_voice_reason):
        overrides = {"decision": "inconclusive", "reason": "on_watchlist", "speaker": None}
    elif "unchecked" in statuses and is_match:
        overrides = {"decision": "inconclusive", "reason": "watchlist_unchecked", "speaker": None}
    return result.model_copy(update={"watchlists": watchlist_results, **overrides})


def adapt_recognizer(recognizer: Recognizer, speaker_count: int) -> list[Recognizer]:
    """Return the recognizers for a watchlist of `speaker_count` speakers. A match by any of them is a hit.

    A small watchlist's pooled threshold comes from perturbed copies of the listed voices, and would miss most of their
    real calls, so it is relaxed, and the speakers' own thresholds decide. A single speaker's pooled threshold also
    suffices by itself: no cohort can relax their own, which would miss a few seconds of them late in a call.
    """
    if speaker_count > MAX_SMALL_WATCHLIST_SIZE:
        return [recognizer]
    recognizer = replace(recognizer, shared_calibration=recognizer.calibration)
    recognizers = [replace(recognizer, pooled_rate_factor=POOLED_RATE_FACTOR)]
    if speaker_count == 1:
        recognizers.append(replace(recognizer, use_own_thresholds=False))
    return recognizers


def _check_watchlist(
    state: AppState, watchlist_name: str, tests: Sequence[ScreeningTest], excluded_name: str | None = None
) -> tuple[Watched, Id | None]:
    try:
        watchlist, snapshot = get_current_snapshot(state, watchlist_name)
    except ApiError as error:
        if error.code == ErrorCode.NO_SPEAKERS:
            return Watched(watchlist=watchlist_name, status="clear"), None
        return Watched(watchlist=watchlist_name, status="unchecked", cause=error.code), None
    if excluded_name in snapshot.speaker_indices:  # that speaker's own entry would outrank a duplicate
        if len(snapshot.ids) == 1:
            return Watched(watchlist=watchlist_name, status="clear"), None
        snapshot = copy_without_speakers(snapshot, frozenset([snapshot.ids[snapshot.speaker_indices[excluded_name]]]))
    false_match_rate = watchlist.settings["false_match_rate"]
    _, recognizer = get_text_independent_recognizer(snapshot)
    recognizers = adapt_recognizer(recognizer, len(snapshot.ids))
    is_clear = True
    for test, recognizer in product(tests, recognizers):
        recognition = recognizer.decide_identity(test.speech, test.alpha_fraction * false_match_rate)
        # An ambiguous match between two listed speakers is still a hit.
        if recognition.is_in_gallery:
            best_index = recognition.candidates[0]
            hit = Watched(watchlist=watchlist_name, status="hit", speaker=snapshot.names[best_index])
            return hit, snapshot.ids[best_index]
        is_clear &= test.is_scan or recognition.decision == "unknown"
    return Watched(watchlist=watchlist_name, status="clear" if is_clear else "inconclusive"), None
