"""Generate the synthetic half of the detector's corpus, as OUTPUT/{seen,unseen}/KIND/SPEAKER/N.opus."""

import argparse
import logging
import re
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count, cycle, islice
from pathlib import Path

import av
import numpy as np
import onnxruntime

from earmark_core.arrays import Floats
from earmark_recipe.synthetic_speech import text_to_speech, vocoders
from earmark_recipe.synthetic_speech.vocoders import CORPUS_RATE_HZ
from earmark_recipe.vad.corpus import decode_file

type Vocoder = Callable[[Floats, np.random.Generator], Floats]
type Synthesizer = Callable[[str, np.random.Generator], Floats]

# Each kind's function and number of files. Slow kinds have fewer.
VOCODERS: dict[str, tuple[Vocoder, int]] = {
    "seen/mimi": (vocoders.resynthesize_with_mimi, 120),
    "seen/world": (vocoders.resynthesize_with_world, 100),
    "seen/lpc": (vocoders.resynthesize_with_lpc, 60),
    "seen/griffin-lim": (vocoders.resynthesize_with_griffin_lim, 120),
    "seen/phase-drift": (vocoders.resynthesize_with_phase_drift, 200),
    "unseen/codec2": (vocoders.resynthesize_with_codec2, 30),
}
SYNTHESIZERS: dict[str, tuple[Synthesizer, int]] = {
    "seen/piper": (text_to_speech.synthesize_with_piper, 240),
    "seen/hibari": (text_to_speech.synthesize_with_hibari, 80),
    "seen/espeak": (text_to_speech.synthesize_with_espeak, 50),
    "seen/flite": (text_to_speech.synthesize_with_flite, 50),
    "unseen/hts": (text_to_speech.synthesize_with_hts, 12),
    "unseen/diphone": (text_to_speech.synthesize_with_diphones, 12),
}
N_KOKORO_FILES = 14
EXCERPT_SAMPLES = 5 * CORPUS_RATE_HZ
OPUS_BIT_RATE = 24_000

logger = logging.getLogger(__name__)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m earmark_recipe.synthetic_speech.generate", description=__doc__)
    parser.add_argument("--speech", type=Path, required=True, help="directory of genuine speech, one file a speaker")
    parser.add_argument("--text", type=Path, nargs="+", required=True, help="files of English prose")
    parser.add_argument("--kokoro-voices", type=Path, help="directory of Kokoro's voice files, such as am_adam.bin")
    parser.add_argument("--kinds", nargs="+", help="generate only these, such as seen/world")
    parser.add_argument("--max-files", type=int, help="per kind")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, required=True)
    options = parser.parse_args(arguments)
    logging.basicConfig(format="%(message)s")
    logger.setLevel(logging.INFO)
    onnxruntime.set_seed(options.seed)

    synthesizers = dict(SYNTHESIZERS)
    if options.kokoro_voices:
        synthesize = partial(text_to_speech.synthesize_with_kokoro, options.kokoro_voices)
        synthesizers["unseen/kokoro"] = (synthesize, N_KOKORO_FILES)
    for kind in options.kinds or [*VOCODERS, *synthesizers]:
        rng, start_s = np.random.default_rng([options.seed, zlib.crc32(kind.encode())]), time.process_time()
        if kind in VOCODERS:
            vocoder, n_files = VOCODERS[kind]
            clips = _resynthesize_excerpts(vocoder, sorted(options.speech.rglob("*.*")), rng)
        else:
            synthesizer, n_files = synthesizers[kind]
            clips = _synthesize_sentences(synthesizer, read_sentences(options.text), rng)
        for index, (speaker, samples) in enumerate(islice(clips, min(n_files, options.max_files or n_files))):
            write_opus(samples, options.output / kind / speaker / f"{index}.opus")
        logger.info("%s: %.0f CPU seconds", kind, time.process_time() - start_s)


def read_sentences(paths: Sequence[Path]) -> list[str]:
    """Return the sentences of 55 to 90 characters that contain only words and commas."""
    text = " ".join(word for path in paths for word in path.read_text("utf-8", "replace").split())
    sentences = sorted(set(re.findall(r"(?<=[.%?!] )[A-Z][a-zI ,']{55,90}[.?]", text)))
    if not sentences:
        raise ValueError(f"no sentence of 55 to 90 characters in {', '.join(map(str, paths))}")
    return sentences


def write_opus(samples: Floats, path: Path) -> None:
    """Encode as the genuine corpus is encoded (CELT, wideband mode), so that the file format carries no label."""
    frame = av.AudioFrame.from_ndarray(_normalize_peak(samples)[None], "flt", "mono")
    frame.sample_rate = CORPUS_RATE_HZ
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream(
            "libopus", CORPUS_RATE_HZ, {"application": "lowdelay"}, layout="mono", bit_rate=OPUS_BIT_RATE
        )
        container.mux(stream.encode(frame) + stream.encode(None))


def _resynthesize_excerpts(
    vocoder: Vocoder, paths: Sequence[Path], rng: np.random.Generator
) -> Iterator[tuple[str, Floats]]:
    for index in cycle(rng.permutation(len(paths))):
        samples = decode_file(paths[index], max_seconds=20, rate_hz=CORPUS_RATE_HZ)
        start = rng.integers(max(1, len(samples) - EXCERPT_SAMPLES))
        yield paths[index].stem, vocoder(_normalize_peak(samples[start : start + EXCERPT_SAMPLES]), rng)


def _synthesize_sentences(
    synthesizer: Synthesizer, sentences: Sequence[str], rng: np.random.Generator
) -> Iterator[tuple[str, Floats]]:
    for index in count():
        yield f"sentence-{index}", synthesizer(sentences[int(rng.integers(len(sentences)))], rng)


def _normalize_peak(samples: Floats) -> Floats:
    return (0.5 * samples / np.abs(samples).max()).astype(np.float32)


if __name__ == "__main__":
    main()
