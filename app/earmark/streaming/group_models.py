"""Loads the models that a live call needs, or finds why it cannot be evaluated."""

from dataclasses import dataclass

from earmark.base.errors import ApiError, ErrorCode
from earmark.base.ids import Id
from earmark.db.tables.groups import Group
from earmark.groups.service import read_group
from earmark.recognition.cache import get_current_snapshot
from earmark.recognition.snapshot import ModelSnapshot
from earmark.state.app_state import AppState
from earmark.streaming.options import CallOptions, is_enrolled
from earmark.streaming.records import make_speaker_erased_error
from earmark.training.opt_outs import is_opted_out


@dataclass(frozen=True)
class GroupModels:
    """A group and its models. `snapshot` is None if the call cannot be evaluated, and `reason` then says why."""

    group: Group
    snapshot: ModelSnapshot | None
    reason: str | None = None


class GroupModelLoader:
    """One instance per call. Its methods block."""

    def __init__(self, state: AppState, group_name: str) -> None:
        self._state, self._group_name = state, group_name
        self._initial_group: Group | None = None

    def load_models(
        self, options: CallOptions, *, is_scoring: bool = False, speaker_id: Id | None = None
    ) -> GroupModels:
        """Raise if the group was replaced, has no models although `is_scoring`, or no longer has `speaker_id`."""
        snapshot = reason = None
        try:
            group, snapshot = get_current_snapshot(self._state, self._group_name)
        except ApiError as error:
            if is_scoring or error.code not in (ErrorCode.NO_SPEAKERS, ErrorCode.NOT_TRAINED):
                raise
            group, reason = read_group(self._state, self._group_name), error.code.value
        initial_group = self._initial_group = self._initial_group or group
        if (group.id, group.settings["mode"]) != (initial_group.id, initial_group.settings["mode"]):
            detail = f"Group {group.name!r} was replaced, or its `mode` changed, during the call."
            raise ApiError(ErrorCode.GROUP_CHANGED, detail)
        if snapshot and speaker_id and speaker_id not in snapshot.speakers:
            raise make_speaker_erased_error()
        claimed_speaker = options.request.speaker
        if options.task != "identify" and not (snapshot and claimed_speaker in snapshot.speaker_indices):
            reason = self._get_claim_reason(claimed_speaker)
        return GroupModels(group, None if reason else snapshot, reason)

    def _get_claim_reason(self, speaker_name: str | None) -> str:
        """Return why a claim that is not in the group's models cannot be verified."""
        if speaker_name is None:
            return "no_claim"
        with self._state.database.read() as session:
            if is_enrolled(session, self._group_name, speaker_name):
                return "not_trained"
            has_opted_out = is_opted_out(self._state, session, self._group_name, speaker_name)
        return "opted_out" if has_opted_out else "not_enrolled"
