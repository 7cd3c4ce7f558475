"""Schemathesis hook that replaces generated audio with speech, since the decoder rejects random bytes."""

from typing import Any

import schemathesis

from tests.harness.audio_files import encode_synthetic_speech


@schemathesis.hook
def before_call(context: Any, case: Any, kwargs: Any) -> None:
    if isinstance(case.body, dict) and isinstance(case.body.get("audio"), list):
        case.body["audio"] = [encode_synthetic_speech("wav", "pcm_s16le", 8000) for _ in case.body["audio"]]
