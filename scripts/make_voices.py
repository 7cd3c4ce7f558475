"""Regenerate the synthetic example voices in app/earmark/audio/voices.

Requires the `espeak-ng` program, and packages that Earmark does not depend on:

    uv run --no-project --with piper-tts,av,soxr,huggingface-hub scripts/make_voices.py
"""

import io
import subprocess
import wave
from pathlib import Path

import av
import numpy as np
from huggingface_hub import hf_hub_download
from piper import PiperVoice

VOICES_DIRECTORY = Path(__file__).resolve().parents[1] / "app/earmark/audio/voices"
PIPER_VOICES = {
    "synthetic-alto": "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
    "synthetic-baritone": "en/en_US/john/medium/en_US-john-medium.onnx",
    "synthetic-mezzo": "en/en_GB/cori/high/en_GB-cori-high.onnx",
}
SENTENCES = """\
I would like to move my appointment to Thursday morning, if there is room.
The parcel arrived yesterday, but two of the glasses inside were broken.
Could you tell me how much is left to pay on the kitchen furniture?
We changed our address in June, and the letters still go to the old house.
My neighbour says that the water will be shut off for most of Friday.
Please send another copy of the bill, because I cannot find the first.
The train was an hour late, so I missed the last ferry to the island.
There is a strange noise from the boiler whenever the heating starts.
I am calling about the blue bicycle that you advertised last week.
Our daughter needs a new library card before the school year begins.
Is it possible to book a quiet table for five people on Saturday?
Somebody left a yellow umbrella in the waiting room this afternoon.
The garden gate has come off its hinges again after all that wind.
I usually pay by cheque, but this month I would rather use a card.
Thank you for ringing back so quickly about the missing luggage.
We should be home by eight, unless the bridge is closed for repairs.
Would you check whether my prescription is ready to be collected?
The engineer promised to visit on Monday, and nobody has turned up.
Good evening, I have never called before and I have a short question.
Can you put me through to whoever looks after the new accounts?
""".splitlines()


def synthesize_with_piper(voice: PiperVoice, sentence: str) -> bytes:
    with wave.open(buffer := io.BytesIO(), "wb") as wav:
        voice.synthesize_wav(sentence, wav)
    return buffer.getvalue()


def synthesize_with_espeak(sentence: str) -> bytes:
    return subprocess.run(["espeak-ng", "-v", "en-us", "--stdout", sentence], capture_output=True, check=True).stdout


def save_opus(wav_bytes: bytes, path: Path) -> None:
    with wave.open(io.BytesIO(wav_bytes)) as wav:
        frame = av.AudioFrame.from_ndarray(np.frombuffer(wav.readframes(10**7), np.int16)[None] // 2, "s16", "mono")
        frame.sample_rate = wav.getframerate()
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream("libopus", rate=16000, layout="mono", bit_rate=24000)
        container.mux(stream.encode(frame) + stream.encode(None))


def main() -> None:
    sentences = iter(SENTENCES)
    for name, model_file in PIPER_VOICES.items():
        model_paths = [hf_hub_download("rhasspy/piper-voices", model_file + suffix) for suffix in ("", ".json")]
        voice = PiperVoice.load(*model_paths)
        for subset, n_clips in (("enrol", 4), ("calls", 2)):
            for clip_number in range(1, n_clips + 1):
                output_path = VOICES_DIRECTORY / subset / name / f"{clip_number}.opus"
                save_opus(synthesize_with_piper(voice, next(sentences)), output_path)
    for clip_number, sentence in enumerate(sentences, 1):
        save_opus(synthesize_with_espeak(sentence), VOICES_DIRECTORY / "calls/unknown" / f"{clip_number}.opus")


if __name__ == "__main__":
    main()
