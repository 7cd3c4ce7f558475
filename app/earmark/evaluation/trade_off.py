"""A group's estimated FNIR and FRR as functions of the false-match rate."""

import numpy as np
from sqlalchemy import select

from earmark.db.tables.speakers import Recording
from earmark.recognition.cache import get_current_snapshot
from earmark.schemas.evaluation import RateCost, TradeOff, TradeOffQuery
from earmark.state.app_state import AppState
from earmark_core.decision.calibration import REFERENCE_SECONDS, REFERENCE_SNR_DB
from earmark_core.decision.recognizer import SUFFICIENT_SPEECH_SECONDS
from earmark_core.decision.trade_off import estimate_false_reject_rates

FALSE_MATCH_RATE_GRID = (0.0001, 0.0002, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2)


def compute_trade_off(state: AppState, group_name: str, query: TradeOffQuery) -> TradeOff:
    """Estimate both curves for the calls that `query` describes, by default like the median enrollment recording."""
    group, snapshot = get_current_snapshot(state, group_name)
    statement = select(Recording.speech_seconds, Recording.snr_db).where(
        Recording.speaker_id.in_(snapshot.sampled_speaker_ids), ~Recording.held
    )
    with state.database.read() as session:
        qualities = [tuple(row) for row in session.execute(statement)]
    median_seconds, median_snr_db = np.median(qualities or [(REFERENCE_SECONDS, REFERENCE_SNR_DB)], axis=0).tolist()
    seconds = min(query.speech_seconds or median_seconds, SUFFICIENT_SPEECH_SECONDS)
    snr_db = median_snr_db if query.snr_db is None else query.snr_db
    rates = sorted({*FALSE_MATCH_RATE_GRID, group.settings["false_match_rate"]})
    recognizer = snapshot.default_recognizer
    n_speakers = len(snapshot.speakers)
    identify_curve, verify_curve = (
        [RateCost(false_match_rate=rate, refused=refused) for rate, refused in zip(rates, reject_rates, strict=True)]
        for reject_rates in estimate_false_reject_rates(
            recognizer, snapshot.embedding_recognizer, np.array(rates), [n_speakers, 1], seconds, snr_db
        )
    )
    return TradeOff(
        engine=snapshot.training_config.engine,
        speech_seconds=seconds,
        snr_db=snr_db,
        lowest_supported_rate=recognizer.calibration.get_min_supported_rate(n_speakers),
        rates=identify_curve,
        lowest_supported_verify_rate=recognizer.calibration.get_min_supported_rate(1),
        verify_rates=verify_curve,
    )
