"""Checks a live call against its group's watchlists, whatever the call's task."""

from earmark.db.tables.groups import Group
from earmark.streaming.context import CallContext
from earmark_core.decision.screening import LIVE_SCHEDULE_FRACTION, LiveScreening, ScreeningTest
from earmark_core.features.utterance import Utterance


class CallScreener:
    """All tasks and evaluations of a call share one schedule's fractions of the watchlists' rates."""

    def __init__(self, context: CallContext) -> None:
        self._context = context
        self._screening = LiveScreening()
        self.screened_fraction = 0.0

    async def screen_speech(self, group: Group, speech: Utterance, schedule_fraction: float) -> None:
        """Test `speech` with the part of `schedule_fraction` that no earlier test has spent."""
        if (fraction := schedule_fraction - self.screened_fraction) > 1e-9 and group.settings.get("watchlists"):
            screening_test = ScreeningTest(speech, LIVE_SCHEDULE_FRACTION * fraction)
            await self._context.run_scoring(self._context.pipeline.screen_speech, group, [screening_test])
        self.screened_fraction = max(self.screened_fraction, schedule_fraction)

    async def scan_window(self, group: Group, window: Utterance, n_new_speaker_windows: int = 0) -> bool:
        """Test the speech that ends with `window`, and return whether the group has watchlists."""
        if not group.settings.get("watchlists"):
            return False
        screening_test = await self._context.run(self._screening.plan_test, window, n_new_speaker_windows)
        await self._context.run_scoring(self._context.pipeline.screen_speech, group, [screening_test])
        return True
