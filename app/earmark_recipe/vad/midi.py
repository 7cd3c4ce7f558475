"""Random General MIDI scores, rendered by FluidSynth, so that the training music has every instrument."""

import struct
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from earmark_core.arrays import Floats
from earmark_recipe.vad.corpus import decode_file

TICKS_PER_SECOND = 200
SCORE_SECONDS = 8
DRUM_CHANNEL = 9
NOTE_ON, CONTROL_CHANGE, PROGRAM_CHANGE, PITCH_BEND = 0x90, 0xB0, 0xC0, 0xE0
MODULATION, REVERB_LEVEL, ALL_SOUND_OFF = 1, 91, 120
ALL_SOUND_OFF_MESSAGES = [[CONTROL_CHANGE + channel, ALL_SOUND_OFF, 0] for channel in range(DRUM_CHANNEL + 1)]
SCALE = np.array([0, 2, 4, 5, 7, 9, 11])

type Event = tuple[float, list[int]]  # time in seconds, MIDI message


def render_random_music(soundfont: Path, n_scores: int, rng: np.random.Generator) -> Floats:
    """Return `n_scores` consecutive scores of `SCORE_SECONDS`, played with `soundfont`, at the telephone rate."""
    events = [
        (index * SCORE_SECONDS + time_s, message)
        for index in range(n_scores)
        for time_s, message in _generate_score(rng)
        if time_s < SCORE_SECONDS
    ]
    # FluidSynth renders until every note has ended.
    events += [(n_scores * SCORE_SECONDS, message) for message in ALL_SOUND_OFF_MESSAGES]
    with tempfile.TemporaryDirectory() as directory:
        score_path, audio_path = Path(directory, "score.mid"), Path(directory, "score.wav")
        score_path.write_bytes(_encode_midi(events))
        options = ["-niq", "-C0", "-r16000", "-F", str(audio_path)]
        subprocess.run(["fluidsynth", *options, soundfont, score_path], check=True)
        return decode_file(audio_path, n_scores * SCORE_SECONDS)


def _generate_score(rng: np.random.Generator) -> list[Event]:
    beat_s, key = rng.uniform(0.3, 0.8), int(rng.integers(12))
    events: list[Event] = [(0, message) for message in ALL_SOUND_OFF_MESSAGES]
    for channel in range(rng.choice([1, 1, 2, 3, 4])):
        events += _generate_part(channel, beat_s, key, rng)
    if rng.random() < 0.4:
        for note in rng.integers(35, 82, rng.integers(2, 7)):
            pattern = np.resize(rng.random(8) < 0.35, int(2 * SCORE_SECONDS / beat_s))
            velocity = int(rng.integers(50, 120))
            events += [
                (step * beat_s / 2, [NOTE_ON + DRUM_CHANNEL, note, velocity]) for step in np.flatnonzero(pattern)
            ]
    return events


def _generate_part(channel: int, beat_s: float, key: int, rng: np.random.Generator) -> list[Event]:
    events: list[Event] = [
        (0, [PROGRAM_CHANGE + channel, int(rng.integers(120))]),
        (0, [CONTROL_CHANGE + channel, MODULATION, int(rng.choice([0, 0, 40, 100]))]),
        (0, [CONTROL_CHANGE + channel, REVERB_LEVEL, int(rng.integers(100))]),
    ]
    center, chord_size, legato = rng.integers(19, 44), rng.choice([1, 1, 1, 2, 3]), rng.uniform(0.4, 1)
    beats, bend_probability = rng.choice([0.25, 0.5, 0.5, 1, 2]), rng.choice([0, 0, 0.3])
    time_s = 0.0
    while time_s < SCORE_SECONDS:
        duration_s = beat_s * beats * rng.choice([1, 1, 1, 2, 3])
        if rng.random() < 0.88:
            degrees = center + rng.integers(-4, 5) + 2 * np.arange(chord_size)
            for note in key + 12 * (degrees // 7) + SCALE[degrees % 7]:
                events.append((time_s, [NOTE_ON + channel, note, int(rng.integers(60, 120))]))
                events.append((time_s + legato * duration_s, [NOTE_ON + channel, note, 0]))
            if rng.random() < bend_probability:
                events += [(time_s + 0.01 * step, [PITCH_BEND + channel, 0, 24 + 4 * step]) for step in range(11)]
        time_s += duration_s
    return events


def _encode_midi(events: list[Event]) -> bytes:
    """Return a Standard MIDI File of format 0, at the default tempo of two quarter notes per second."""
    track, previous_tick = bytearray(), 0
    for time_s, message in sorted(events, key=lambda event: event[0]):
        tick = round(time_s * TICKS_PER_SECOND)
        high_bits, low_bits = divmod(tick - previous_tick, 128)
        track += bytes([128 + high_bits, low_bits, *message])
        previous_tick = tick
    track += b"\x00\xff\x2f\x00"  # end of track
    return struct.pack(">4sIHHH4sI", b"MThd", 6, 0, 1, TICKS_PER_SECOND // 2, b"MTrk", len(track)) + track
