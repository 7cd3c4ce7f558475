"""Train the voice activity detector's network, and write its weights as a Python module."""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from earmark_recipe.vad.corpus import label_speech, read_waveforms
from earmark_recipe.vad.examples import Corpus
from earmark_recipe.vad.midi import render_random_music
from earmark_recipe.vad.model import format_weights_module
from earmark_recipe.vad.training import generate_buckets, train_network

N_MIDI_SCORES = 400


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m earmark_recipe.vad", description=__doc__)
    for name, content in {"speech": "clean speech", "music": "instrumental music", "noise": "other sounds"}.items():
        parser.add_argument(f"--{name}", type=Path, nargs="+", required=True, help=f"directories of {content}")
    parser.add_argument("--rooms", type=Path, required=True, help="directory of room impulse responses")
    parser.add_argument("--soundfont", type=Path, help="General MIDI SoundFont for random music; needs fluidsynth")
    parser.add_argument("--hours", type=float, default=17, help="duration of the generated examples")
    parser.add_argument("--steps", type=int, default=3500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, required=True, help="path of vad_weights.py")
    options = parser.parse_args(arguments)
    logging.basicConfig(level=logging.INFO, format="%(message)s")

    midi_rng, example_rng, training_rng = np.random.default_rng(options.seed).spawn(3)
    corpus = Corpus(
        speech=[[label_speech(samples) for samples in read_waveforms(directory)] for directory in options.speech],
        music=[read_waveforms(directory) for directory in options.music],
        noises=[read_waveforms(directory) for directory in options.noise],
        rooms=read_waveforms(options.rooms),
    )
    if options.soundfont:
        corpus.music.append([render_random_music(options.soundfont, N_MIDI_SCORES, midi_rng)])
    network = train_network(generate_buckets(corpus, options.hours, example_rng), options.steps, training_rng)
    options.output.write_text(format_weights_module(network))


if __name__ == "__main__":
    main()
