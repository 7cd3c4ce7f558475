"""Decoding of a long recording in blocks of about `BLOCK_SECONDS`, at the telephone sample rate."""

from collections.abc import Iterator

import numpy as np

from earmark.audio.channels import select_channel
from earmark.audio.decode import decode_blocks
from earmark.audio.formats import AudioOptions
from earmark.audio.waveform import Waveform
from earmark.base.errors import ApiError
from earmark_core.diarization.blockwise import BLOCK_SECONDS
from earmark_core.diarization.crosstalk import remove_crosstalk
from earmark_core.diarization.speech_detection import detect_conversation_speech
from earmark_core.features.utterance import RATE_HZ, Utterance

MAX_RECORDING_SECONDS = 2 * 3600

type AudioBlock = dict[int, Waveform]  # by channel index; all of equal length


def read_blocks(data: bytes, options: AudioOptions) -> Iterator[AudioBlock]:
    for waveforms in decode_blocks(data, options, MAX_RECORDING_SECONDS, BLOCK_SECONDS):
        n_samples = round(max(waveform.seconds for waveform in waveforms) * RATE_HZ)
        selected_channels = dict(enumerate(waveforms))
        if options.channel is not None:
            selected_channels = {options.channel: select_channel(waveforms, options.channel)}
        yield {channel: _resample_to_narrowband(waveform, n_samples) for channel, waveform in selected_channels.items()}


def get_block_seconds(block: AudioBlock) -> float:
    return next(iter(block.values())).seconds


def select_channel_utterances(block: AudioBlock) -> dict[int, Utterance]:
    """Return the utterance of the best channel or, if the channels carry different speakers, of every channel."""
    waveforms = list(block.values())
    try:
        best_waveform = select_channel(waveforms, None)
    except ApiError:  # ambiguous_channel
        utterances = [detect_conversation_speech(waveform.samples) for waveform in waveforms]
        channel_utterances = remove_crosstalk(utterances, [waveform.samples for waveform in waveforms])
        return dict(zip(block, channel_utterances, strict=True))
    return {list(block)[waveforms.index(best_waveform)]: detect_conversation_speech(best_waveform.samples)}


def _resample_to_narrowband(waveform: Waveform, n_samples: int) -> Waveform:
    """Return the waveform at `RATE_HZ`, truncated or zero-padded to `n_samples`."""
    samples = waveform.to_telephone_rate()
    samples = np.pad(samples[:n_samples], (0, max(0, n_samples - len(samples))))
    return Waveform(samples, RATE_HZ, waveform.clipping, waveform.lost_fraction)
