"""Screening of a caller against a watchlist's listed voices, together with its enrolled speakers."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from sqlalchemy import select

from earmark.base.errors import ApiError
from earmark.base.ids import Id
from earmark.db.queries import find_group
from earmark.db.tables.fraud import ListedVoiceprint
from earmark.db.tables.groups import Group
from earmark.fraud.listed_voices import build_listed_filter
from earmark.fraud.voiceprint_index import load_index
from earmark.fraud.voiceprints import compute_voiceprint, get_extractor, get_link_model
from earmark.schemas.recognition import Watched
from earmark.state.app_state import AppState
from earmark_core.decision.linking import search_voiceprints
from earmark_core.decision.screening import ScreeningTest

type WatchlistResult = tuple[Watched, Id | None]


def check_with_listed_voices(
    state: AppState,
    watchlist_name: str,
    tests: Sequence[ScreeningTest],
    check_speakers: Callable[[AppState, str, Sequence[ScreeningTest]], WatchlistResult],
) -> WatchlistResult:
    """Return the result of `check_speakers`, unless a listed voice gives a hit or cannot be checked.

    The enrolled speakers, and the listed voices of each network, get equal fractions of the watchlist's rate.
    """
    statement = select(ListedVoiceprint.network).join(Group).where(Group.name == watchlist_name).distinct()
    with state.database.read() as session:
        networks = session.scalars(statement).all()
        watchlist = find_group(session, watchlist_name) if networks else None
    if not watchlist:
        return check_speakers(state, watchlist_name, tests)
    n_searches = len(networks) + bool(watchlist.n_speakers)
    tests = [replace(test, alpha_fraction=test.alpha_fraction / n_searches) for test in tests]
    result = check_speakers(state, watchlist_name, tests)
    if result[0].status == "hit":
        return result
    for network in networks:
        try:
            if name := _find_listed_voice(state, watchlist, network, tests):
                return Watched(watchlist=watchlist_name, status="hit", speaker=name), None
        except ApiError as error:
            result = Watched(watchlist=watchlist_name, status="unchecked", cause=error.code), None
    return result


def _find_listed_voice(state: AppState, watchlist: Group, network: str, tests: Sequence[ScreeningTest]) -> str | None:
    if not (index := load_index(state, ListedVoiceprint, watchlist.id, network)):
        return None
    extractor, link_model = get_extractor(state, network), get_link_model(network)
    for test in tests:
        rate = test.alpha_fraction * watchlist.settings["false_match_rate"]
        probe = compute_voiceprint(test.speech, extractor)
        matches = search_voiceprints(link_model, probe, test.speech.seconds, index.voiceprints, rate)
        for key in index.keys[matches.indices].tolist():
            with state.database.read() as session:
                name_query = select(ListedVoiceprint.name).filter_by(index_key=key).where(build_listed_filter())
                if name := session.scalar(name_query):
                    return name
    return None
