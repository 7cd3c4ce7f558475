"""Audio files in multipart requests."""

import io
from collections.abc import Sequence
from typing import Annotated

from fastapi import File, UploadFile

from earmark.audio.decode import decode_audio
from earmark.audio.formats import AudioOptions
from earmark.audio.storage import CompressedWaveform
from earmark.audio.waveform import Waveform, require_speech
from earmark.base.errors import ApiError, ErrorCode
from earmark.base.memory_budget import current_reservation
from earmark.base.metrics import time_stage

MAX_FILES = 100
MAX_TOTAL_SECONDS = 3600
MAX_UNCOMPRESSED_SECONDS = 300  # the later files of a longer request are held as `CompressedWaveform`

# A list even for one file, so that a second file is rejected instead of ignored.
SingleAudioUpload = Annotated[list[UploadFile], File(min_length=1, max_length=1, description="One recording")]
MultipleAudioUploads = Annotated[
    list[UploadFile], File(min_length=1, max_length=MAX_FILES, description="One or more recordings")
]


def take_upload_bytes(upload: UploadFile) -> bytes:
    """Return the content of `upload` and close it, so that its memory is freed together with the result."""
    with upload.file as file:
        buffer = getattr(file, "_file", file)  # of a SpooledTemporaryFile
        return buffer.getvalue() if isinstance(buffer, io.BytesIO) else file.read()  # `getvalue` does not copy


def read_waveforms(uploads: Sequence[UploadFile], options: AudioOptions) -> list[Waveform]:
    """Decode every upload. Raises an `ApiError` that names the first file that is unreadable or has no speech."""
    waveforms: list[Waveform] = []
    for file_number, upload in enumerate(uploads, 1):
        try:
            with time_stage("decode"):
                waveforms.append(decode_audio(take_upload_bytes(upload), options))
            with time_stage("detect"):
                require_speech(waveforms[-1])
        except ApiError as error:
            prefix = f"File {file_number} ({(upload.filename or '')[:100]}): " if len(uploads) > 1 else ""
            raise ApiError(error.code, prefix + error.detail) from None
        if (total_seconds := sum(waveform.seconds for waveform in waveforms)) > MAX_TOTAL_SECONDS:
            detail = f"The request exceeds the limit of {MAX_TOTAL_SECONDS // 60} minutes of audio."
            raise ApiError(ErrorCode.AUDIO_TOO_LONG, detail)
        if len(uploads) > 1 and total_seconds > MAX_UNCOMPRESSED_SECONDS:
            waveforms[-1] = CompressedWaveform.from_waveform(waveforms[-1])
        if reservation := current_reservation.get():
            reservation.set_bytes("encoded", reservation.get_bytes("encoded") - (upload.size or 0))
            reservation.set_bytes("decoded", sum(map(_estimate_retained_bytes, waveforms)))
    return waveforms


def _estimate_retained_bytes(waveform: Waveform) -> int:
    """Count the utterance, and either the samples or the FLAC with the two copies that storing it makes."""
    source_bytes = 3 * len(waveform.flac) if isinstance(waveform, CompressedWaveform) else waveform.samples.nbytes
    return waveform.get_utterance().samples.nbytes + source_bytes
