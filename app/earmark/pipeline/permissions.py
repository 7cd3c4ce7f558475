"""Authorization of recognition requests, and redaction of their results."""

from earmark.access.principals import Principal, make_forbidden_error
from earmark.access.throttle import check_throttle
from earmark.groups.service import read_group
from earmark.schemas.recognition import Answer, EngineQuery, FuseQuery, RecognitionQuery
from earmark.state.app_state import AppState


def authorize_request(
    state: AppState, principal: Principal, group_name: str, query: RecognitionQuery, claimed_speaker: str | None = None
) -> None:
    """Raise `ApiError` if `principal` may not use an option in `query`, or if `claimed_speaker` is throttled."""
    if query.evaluation:
        principal.require_scope("admin", group_name)
    if query.leave_out:
        principal.require_scope("identify", query.resolve_agent(group_name)[0])
    engine = query.engine if isinstance(query, EngineQuery) else None
    # Each additional engine would give an impostor another attempt at the full false-match rate.
    if not principal.can_view_scores and (engine not in (None, "auto") or isinstance(query, FuseQuery)):
        raise make_forbidden_error("Choosing or fusing engines needs a key that is allowed `scores`.")
    if query.false_match_rate and not principal.is_admin:
        group_rate = read_group(state, group_name).settings["false_match_rate"]
        principal.check_false_match_rate(group_rate, query.false_match_rate)
    if claimed_speaker is not None and not query.evaluation:
        check_throttle(state, group_name, claimed_speaker)


def redact_result[ResultT: Answer](principal: Principal, result: ResultT) -> ResultT:
    """Remove what the key may not see. Candidates enumerate a group, and scores enable hill-climbing attacks."""
    if principal.can_view_scores and all(principal.can_access_group(entry.watchlist) for entry in result.watchlists):
        return result
    watchlists = [
        entry
        if principal.can_view_scores and principal.can_access_group(entry.watchlist)
        else entry.model_copy(update={"speaker": None})
        for entry in result.watchlists
    ]
    candidates = result.candidates if principal.can_view_scores else []
    return result.model_copy(update={"candidates": candidates, "watchlists": watchlists})
