"""Detection rate and false alarm rate of replay detection. Requires SoX with GSM and MP3 support."""

import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle

import numpy as np

from benchmarks.reporting import format_table, publish_results
from earmark.audio.decode import decode_audio
from earmark.audio.formats import AudioOptions
from earmark_core.arrays import Floats
from earmark_core.features.augmentation import add_noise, add_reverberation, simulate_handset, simulate_landline
from earmark_core.features.utterance import RATE_HZ, Utterance
from earmark_core.features.vad import detect_voice_activity
from earmark_core.fingerprints.fingerprint import Fingerprint, compute_fingerprint
from earmark_core.fingerprints.search import MATCH_THRESHOLD, compute_match_score, compute_match_threshold
from tests.harness.corpus import IMPOSTOR_LABEL, SHARED_DIRECTORY, load_utterances

SNR_DB = 20
MAX_TRIM_FRACTION = 0.15  # of the length, from each end


def apply_codec(samples: Floats, *codec: str) -> Floats:
    command = ["sox", "-R", "-t", "f32", "-r", str(RATE_HZ), "-c", "1", "-", *codec, "-"]
    pcm = (0.7 * samples / np.abs(samples).max()).astype(np.float32).tobytes()
    encoded = subprocess.run(command, input=pcm, capture_output=True, check=True).stdout
    return decode_audio(encoded, AudioOptions(encoding="gsm")).samples  # an MP3's own header takes precedence


def build_replay_channels(rng: np.random.Generator) -> dict[str, Callable[[Floats], Floats]]:
    noise_paths = sorted((SHARED_DIRECTORY / "speech/noise").iterdir())[::8]
    noises = cycle([decode_audio(path.read_bytes()).get_utterance().samples for path in noise_paths])

    def add_recorded_noise(samples: Floats) -> Floats:
        return add_noise(samples, np.resize(next(noises), len(samples)), SNR_DB)

    def simulate_playback(samples: Floats) -> Floats:
        return simulate_handset(add_reverberation(samples, rng), rng)

    return {
        "GSM": lambda samples: apply_codec(simulate_landline(add_recorded_noise(samples)), "-t", "gsm"),
        "MP3": lambda samples: add_recorded_noise(apply_codec(samples, "-t", "mp3", "-C", "16")),
        "Room, then GSM": lambda samples: apply_codec(
            simulate_landline(add_recorded_noise(simulate_playback(samples))), "-t", "gsm"
        ),
    }


def trim_randomly(samples: Floats, rng: np.random.Generator) -> Floats:
    start, end = rng.integers(1, int(MAX_TRIM_FRACTION * len(samples)), 2)
    return samples[start:-end]


def is_flagged(utterance: Utterance, stored_fingerprints: Sequence[Fingerprint], *, is_passphrase: bool) -> bool:
    threshold = compute_match_threshold(utterance.seconds, len(stored_fingerprints) if is_passphrase else 0)
    return compute_match_score(utterance, [np.concatenate(stored_fingerprints)]) >= threshold


def format_proportion(outcomes: Sequence[bool]) -> str:
    return f"{100 * np.mean(outcomes):.1f}% of {len(outcomes)}"


def run_trials(corpus: str, rng: np.random.Generator) -> Iterator[tuple[str, bool]]:
    """Yield `(condition, is_flagged)` for each speaker of `corpus`.

    Each landline call, and each enrolled repetition of a passphrase, is checked against all of the speaker's others.
    Then enrollment clips and calls are replayed over each channel.
    """
    replay_channels, is_passphrase = build_replay_channels(rng), corpus == "passphrase"
    for name, calls in load_utterances(f"{corpus}/landline").items():
        if name == IMPOSTOR_LABEL:
            continue
        enrollment_utterances = load_utterances(f"{corpus}/enrol")[name]
        fingerprints = {utterance: compute_fingerprint(utterance) for utterance in [*enrollment_utterances, *calls]}
        for fresh in fingerprints if is_passphrase else calls:
            others = [fingerprint for utterance, fingerprint in fingerprints.items() if utterance is not fresh]
            yield "False alarms", is_flagged(fresh, others, is_passphrase=is_passphrase)
        for original in [*enrollment_utterances[:2], *calls[:2]]:
            for condition, apply_channel in replay_channels.items():
                replayed = detect_voice_activity(apply_channel(trim_randomly(original.samples, rng)))
                yield condition, is_flagged(replayed, list(fingerprints.values()), is_passphrase=is_passphrase)


def measure_one_hour_search() -> str:
    """Search impostor calls in the maximum stored history of one speaker, the worst case for false alarms."""
    calls = load_utterances("calls/landline")
    target_fingerprints = np.concatenate(
        [compute_fingerprint(call) for name in calls if name != IMPOSTOR_LABEL for call in calls[name]]
    )
    # The corpus has only 28 minutes of calls, so reversed and negated copies fill the hour.
    one_hour_fingerprints = np.concatenate(
        [target_fingerprints, target_fingerprints[::-1], -target_fingerprints[: len(target_fingerprints) // 7]]
    )
    cpu_start_s = time.process_time()
    similarities = [compute_match_score(call, [one_hour_fingerprints]) for call in calls[IMPOSTOR_LABEL][::6]]
    search_ms = 1000 * (time.process_time() - cpu_start_s) / len(similarities)
    return (
        f"Against an hour of fingerprints a 4 s call takes {search_ms:.0f} ms of one core, and the highest score "
        f"of {len(similarities)} impostors' calls was {max(similarities):.1f}, where {MATCH_THRESHOLD} is a replay."
    )


def main() -> None:
    rows, columns = [], ["GSM", "MP3", "Room, then GSM", "False alarms"]
    for corpus, title in {"calls": "Free speech, 4 s", "passphrase": "Passphrase, 1 s"}.items():
        outcomes = list(run_trials(corpus, np.random.default_rng(0)))
        flags_by_column = [[flagged for condition, flagged in outcomes if condition == column] for column in columns]
        rows.append([title, *map(format_proportion, flags_by_column)])
    publish_results("replay", f"{format_table(['Flagged', *columns], rows)}\n\n{measure_one_hour_search()}")


if __name__ == "__main__":
    main()
