"""The exemption of recurring prompts from the replay check."""

import uuid

import numpy as np

from earmark.access.principals import Principal
from earmark.audio.decode import decode_audio
from earmark.enrollment.enroll import enroll_speaker
from earmark.fraud import prompts
from earmark.fraud.replay import detect_replay
from earmark.groups.service import configure_group, read_group
from earmark.recognition.cache import get_current_snapshot
from earmark.schemas.groups import GroupSettings
from earmark.schemas.speakers import EnrollQuery
from earmark.training.job import train_group
from earmark_core.features.utterance import Utterance


def test_prompt_is_exempt_only_if_the_match_does_not_depend_on_it(context, voices, monkeypatch):
    name, principal = uuid.uuid4().hex, Principal()
    configure_group(context, principal, name, GroupSettings(classifiers=[]))
    waveforms = [decode_audio(path.read_bytes()) for path in voices["alto"][:2]]
    enroll_speaker(context, principal, name, "ana", waveforms, EnrollQuery())
    train_group(context, read_group(context, name).id)
    group, snapshot = get_current_snapshot(context, name)
    prompt, fresh_speech = (
        decode_audio(path.read_bytes()).get_utterance() for path in (voices["baritone"][0], voices["alto"][2])
    )
    noise = Utterance(np.random.default_rng(0).standard_normal(16_000, dtype=np.float32), np.ones(200, bool), 30.0)

    def is_replay(*parts, **options):
        return detect_replay(context, group, snapshot.ids[0], Utterance.concatenate(parts), **options)

    assert not is_replay(prompt, is_verified=True)
    assert not is_replay(prompt, is_verified=False, is_live=True)
    assert is_replay(prompt, is_verified=True, is_live=True)
    assert is_replay(prompt, noise, is_verified=True)
    assert not is_replay(prompt, fresh_speech, is_verified=True)

    # At this limit every prompt resembles the caller, which must not refuse a clean copy.
    monkeypatch.setattr(prompts, "MAX_PROMPT_SIMILARITY", -1.0)
    call = Utterance.concatenate([prompt, fresh_speech])
    is_repeated = np.concatenate([prompt.is_speech, np.zeros_like(fresh_speech.is_speech)])
    exemptions = [
        prompts.is_only_prompt_repeated(
            context, snapshot.ids[0], call, is_repeated, is_live=False, is_verified=True, is_clean_copy=is_clean_copy
        )
        for is_clean_copy in (True, False)
    ]
    assert exemptions == [True, False]
