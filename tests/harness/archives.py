"""Mono call recordings with prompts, hold music and an agent, assembled from single-speaker recordings."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from earmark.audio.decode import decode_audio
from earmark_core.arrays import Floats
from earmark_core.features.utterance import RATE_HZ, VAD_FRAME_SAMPLES, Utterance
from tests.harness.audio_files import encode_audio
from tests.harness.conversations import Turn
from tests.harness.corpus import CALLS_DIRECTORY, IMPOSTOR_LABEL, SHARED_DIRECTORY

BANK_DIRECTORY = SHARED_DIRECTORY / "speech/bank"
MUSIC_DIRECTORY = Path("/usr/share/asterisk/moh")
IVR_SPEAKER = "ls1462"
N_AGENT_ENROLLMENT_CALLS = 2
N_AGENT_ARCHIVE_CALLS = 3
MISFILE_INTERVAL = 3  # customers


@dataclass(frozen=True)
class ArchivedCall:
    audio: bytes
    turns: list[Turn]  # labeled "customer", "agent", "prompt" or "music"
    is_misfiled: bool = False


@cache
def load_utterance(path: Path) -> Utterance:
    return decode_audio(path.read_bytes()).get_utterance()


def split_into_turns(utterance: Utterance, n_turns: int) -> list[Floats]:
    """Cut at the quietest frame near each of the equally spaced boundaries."""
    power = np.square(utterance.samples).reshape(-1, VAD_FRAME_SAMPLES).mean(axis=1)
    smoothed, radius = np.convolve(power, np.ones(15), "same"), len(power) // (3 * n_turns)
    starts = [len(power) * index // n_turns - radius for index in range(1, n_turns)]
    boundaries = [start + int(smoothed[start : start + 2 * radius].argmin()) for start in starts]
    return np.split(utterance.samples, [boundary * VAD_FRAME_SAMPLES for boundary in boundaries])


def assemble_call(
    customer: Utterance,
    agent: Utterance,
    prompts: Sequence[Utterance],
    music: Floats,
    rng: np.random.Generator,
    *,
    is_misfiled: bool = False,
) -> ArchivedCall:
    """Play `prompts`, then `music`, then a dialogue. Each party has its own level, and the mix is coded as G.711."""
    parts = [*(("prompt", prompt.samples) for prompt in prompts), ("music", music)]
    n_turns = int(rng.integers(3, 5))
    for agent_turn, customer_turn in zip(*(split_into_turns(side, n_turns) for side in (agent, customer)), strict=True):
        parts += [("agent", agent_turn), ("customer", customer_turn)]
    gains = {label: 10 ** (rng.uniform(-4, 4) / 20) for label in ("prompt", "music", "agent", "customer")}
    chunks, turns, offset = [], [], 0
    for label, samples in parts:
        gap = np.zeros(int(max(0, rng.uniform(-0.2, 0.7)) * RATE_HZ), np.float32)
        turns.append((offset / RATE_HZ, (offset + len(samples)) / RATE_HZ, label))
        chunks += [gains[label] * samples, gap]
        offset += len(samples) + len(gap)
    mix = np.concatenate(chunks).astype(np.float32)
    mix += 1e-3 * mix.std() * rng.standard_normal(len(mix), dtype=np.float32)
    return ArchivedCall(encode_audio(0.9 * mix / np.abs(mix).max(), codec="pcm_mulaw"), turns, is_misfiled)


def list_agent_calls() -> dict[str, list[Path]]:
    """The impostors of `bank` who have enough calls. The first calls enroll them, and the next are archived."""
    paths_by_agent: dict[str, list[Path]] = {}
    for path in sorted((BANK_DIRECTORY / "other-day" / IMPOSTOR_LABEL).iterdir()):
        paths_by_agent.setdefault(path.name.partition("-")[0], []).append(path)
    n_required = N_AGENT_ENROLLMENT_CALLS + N_AGENT_ARCHIVE_CALLS
    return {agent: paths for agent, paths in paths_by_agent.items() if len(paths) > n_required}


def list_customer_calls() -> dict[str, list[Path]]:
    """Three calls of each customer's first day."""
    return {
        directory.name: [*sorted(directory.iterdir()), min((BANK_DIRECTORY / "same-day" / directory.name).iterdir())]
        for directory in sorted((BANK_DIRECTORY / "enrol").iterdir())
    }


def build_bank_archive(seed: int = 0) -> dict[str, list[ArchivedCall]]:
    """Return each customer's calls. Every third customer also has another customer's call.

    Each call has the greeting and one of six other prompts. Agents are drawn with replacement, but no customer hears
    one recording of an agent twice, because that would be removed as a prompt.
    """
    rng = np.random.default_rng(seed)
    greeting, *announcements = map(load_utterance, sorted((CALLS_DIRECTORY / "enrol-extra" / IVR_SPEAKER).iterdir()))
    tracks = [decode_audio(path.read_bytes()).to_telephone_rate() for path in sorted(MUSIC_DIRECTORY.glob("*.wav"))]
    agent_paths = [
        path
        for paths in list_agent_calls().values()
        for path in paths[N_AGENT_ENROLLMENT_CALLS:][:N_AGENT_ARCHIVE_CALLS]
    ]
    customers = list_customer_calls()
    names, archive = list(customers), {}
    for index, (name, own_paths) in enumerate(customers.items()):
        misfiled_path = max((BANK_DIRECTORY / "same-day" / names[index - 1]).iterdir())
        paths = [*own_paths, *[misfiled_path] * (index % MISFILE_INTERVAL == 0)]
        calls = []
        for path, agent_index in zip(paths, rng.permutation(len(agent_paths)), strict=False):
            track = tracks[rng.integers(len(tracks))]
            music = track[rng.integers(len(track) - 5 * RATE_HZ) :][: 5 * RATE_HZ]
            music = music * (0.5 * greeting.samples.std() / music.std())
            prompts = [greeting, announcements[rng.integers(len(announcements))]]
            sides = load_utterance(path), load_utterance(agent_paths[agent_index])
            calls.append(assemble_call(*sides, prompts, music, rng, is_misfiled=path == misfiled_path))
        archive[name] = [calls[position] for position in rng.permutation(len(calls))]
    return archive
