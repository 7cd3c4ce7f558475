"""One evaluation of a live call, in this process."""

import uuid
import weakref
from dataclasses import replace

from earmark.access.principals import Principal
from earmark.audio.decode import decode_audio
from earmark.enrollment.enroll import enroll_speaker
from earmark.groups.service import configure_group, read_group
from earmark.pipeline.checks import RecognitionPipeline, RecognitionRequest
from earmark.recognition.cache import get_current_snapshot
from earmark.schemas.groups import GroupSettings
from earmark.schemas.recognition import EngineQuery
from earmark.schemas.speakers import EnrollQuery
from earmark.streaming.group_models import GroupModels
from earmark.streaming.recognition import REPLAY_CHECK_WINDOWS, Evaluation
from earmark.training.job import train_group
from earmark_core.decision.sequential import AlphaBudget


def test_a_match_that_is_flagged_as_a_replay_retains_no_windows(context, voices):
    group_name, waveforms = uuid.uuid4().hex, [decode_audio(path.read_bytes()) for path in voices["alto"][:2]]
    configure_group(context, Principal(), group_name, GroupSettings(classifiers=[], false_match_rate=0.3))
    enroll_speaker(context, Principal(), group_name, "alto", waveforms, EnrollQuery())
    train_group(context, read_group(context, group_name).id)
    models, speech = GroupModels(*get_current_snapshot(context, group_name)), waveforms[0].get_utterance()
    pipeline = RecognitionPipeline(context, RecognitionRequest(Principal(), group_name, EngineQuery(), "stream"))
    evaluation = Evaluation(pipeline, EngineQuery(), uuid.uuid4(), models, AlphaBudget())
    evaluation.schedule.add_samples(speech.samples)
    evaluation.run_test(models, evaluation.poll_test(ended=True))
    references = []
    for _ in range(2 * REPLAY_CHECK_WINDOWS):
        references.append(weakref.ref(window := replace(speech)))
        evaluation.process_window(models, window)
    assert (evaluation.is_match, evaluation.result.replay) == (True, True)
    assert references[0]() is None
