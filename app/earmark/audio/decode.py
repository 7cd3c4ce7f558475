"""Decoding of uploaded bytes into waveforms."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import av
import numpy as np

from earmark.audio.channels import select_channel
from earmark.audio.formats import AudioOptions
from earmark.audio.frames import make_unreadable_error, read_packets
from earmark.audio.timeline import Timeline
from earmark.audio.track import Track
from earmark.audio.waveform import Waveform, require_natural_speed
from earmark.base.errors import ApiError, ErrorCode
from earmark.base.memory_budget import current_reservation

# Decoding budget per second of `max_seconds`, because a small file can contain many channels or empty packets.
MAX_SAMPLES_PER_SECOND = 6 * 48000
MAX_PACKETS_PER_SECOND = 500
PADDING_SECONDS = 0.25  # lossy encoders lengthen a recording slightly
MAX_SILENCE_FRACTION = 0.5  # of `max_seconds`, for the gaps between timestamps
SPEED_EXCERPT_SECONDS = 20
WORKING_MEMORY_FACTOR = 3  # the peak memory of analyzing decoded samples, relative to their size
RESERVATION_STEP_SAMPLES = 2**18


def decode_audio(data: bytes, options: AudioOptions = AudioOptions(), *, max_seconds: float = 600) -> Waveform:  # noqa: B008
    """Decode the speaker's channel. For any `data`, the only exception is `ApiError` with status 413 or 422."""
    (waveforms,) = decode_blocks(data, options, max_seconds)
    del data  # frees it before the channels are analyzed, unless the caller holds a reference
    return select_channel(waveforms, options.channel)


def decode_blocks(
    data: bytes, options: AudioOptions, max_seconds: float, block_seconds: int | None = None
) -> Iterator[list[Waveform]]:
    """Yield one waveform per channel, in blocks of `block_seconds`, or in one block if that is None.

    A short remainder joins the last block, which may therefore be up to 25% longer.
    """
    is_speed_validated = block_seconds is None  # `require_speech` validates the selected channel of a whole file
    try:
        for waveforms in _read_channels(data, options, max_seconds, block_seconds):
            if not any(len(waveform.samples) for waveform in waveforms):
                raise make_unreadable_error("The file has no decodable audio.", "Check that the recording is complete.")
            is_speed_validated = is_speed_validated or _validate_block_speed(waveforms)
            yield waveforms
    except (av.FFmpegError, ValueError, OverflowError, IndexError) as error:  # PyAV raises all for corrupt streams
        raise make_unreadable_error("The file is damaged.") from error


def _validate_block_speed(waveforms: list[Waveform]) -> bool:
    """Apply `require_natural_speed` to an excerpt of the loudest channel, and return whether it had speech."""
    waveform = max(waveforms, key=lambda waveform: np.vecdot(waveform.samples, waveform.samples))
    excerpt_samples = SPEED_EXCERPT_SECONDS * waveform.rate_hz
    parts = np.array_split(waveform.samples, max(1, len(waveform.samples) // excerpt_samples))
    excerpt = replace(waveform, samples=max(parts, key=lambda part: np.vecdot(part, part)))
    require_natural_speed(excerpt)
    return excerpt.get_utterance().seconds > 0


def _read_channels(
    data: bytes, options: AudioOptions, max_seconds: float, block_seconds: int | None
) -> Iterator[list[Waveform]]:
    tracks: defaultdict[int, Track] = defaultdict(Track)
    timelines: defaultdict[int, Timeline] = defaultdict(lambda: Timeline(MAX_SILENCE_FRACTION * max_seconds))
    n_samples = n_reserved_samples = emitted_seconds = 0
    reservation = current_reservation.get()
    for n_packets, (index, frames, start_seconds) in enumerate(read_packets(data, options)):
        track = tracks[index]
        gap_seconds = timelines[index].measure_gap(start_seconds, track.seconds)
        for n_added_samples in _append_packet(track, frames, gap_seconds, emitted_seconds):
            n_samples += n_added_samples
            _check_limits(track.seconds, n_samples, n_packets, max_seconds)
            if reservation and n_samples >= n_reserved_samples + RESERVATION_STEP_SAMPLES:
                n_reserved_samples = n_samples
                buffered_bytes = sum(track.buffered_bytes for track in tracks.values())
                reservation.reserve_for_decoding(WORKING_MEMORY_FACTOR * buffered_bytes)
            while block_seconds and track.seconds - emitted_seconds > 1.25 * block_seconds:
                emitted_seconds += block_seconds
                yield [waveform for key in sorted(tracks) for waveform in tracks[key].pop_waveforms(block_seconds)]
    yield [waveform for index in sorted(tracks) for waveform in tracks.pop(index).finalize_waveforms()]


def _append_packet(
    track: Track, frames: list[av.AudioFrame], gap_seconds: float, emitted_seconds: int
) -> Iterator[int]:
    """Append a gap's silence a second at a time, to bound memory use, then `frames`. Yield each step's sample count."""
    # Blocks that were emitted for another track during the gap already cover that part of it.
    skipped_seconds = min(gap_seconds, max(0, emitted_seconds - track.seconds))
    track.seconds += skipped_seconds
    gap_seconds -= skipped_seconds
    while gap_seconds > 0:
        yield track.add_silence(min(gap_seconds, 1), frames[0])
        gap_seconds -= 1
    yield sum(map(track.add_frame, frames))


def _check_limits(seconds: float, n_samples: int, n_packets: int, max_seconds: float) -> None:
    allowed_seconds = max_seconds + PADDING_SECONDS
    if seconds > allowed_seconds:
        raise ApiError(ErrorCode.AUDIO_TOO_LONG, f"The audio lasts over {max_seconds:g} s. Send a shorter part.")
    if max(n_samples / MAX_SAMPLES_PER_SECOND, n_packets / MAX_PACKETS_PER_SECOND) > allowed_seconds:
        raise ApiError(
            ErrorCode.AUDIO_TOO_LONG,
            f"The audio exceeds the decoding budget of {max_seconds:g} s of six channels at 48 kHz. "
            "Send a shorter part, fewer channels or a lower sample rate.",
        )
