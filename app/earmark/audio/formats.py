"""Allowlists of FFmpeg demuxers and decoders, and the audio options of a request."""

from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

MIN_RATE_HZ, MAX_RATE_HZ = 4000, 384000
MAX_CHANNELS = 8

# Excludes playlists, scripts and devices, so that no input can reference another file.
DEMUXERS = (
    "wav,w64,aiff,au,caf,nistsphere,ircam,sox,voc,flac,wv,ape,tta,shn,mp3,aac,loas,ac3,eac3,dts,ogg,"
    "mov,matroska,asf,avi,flv,mpeg,mpegts,rm,amr,ilbc,qcp,dss,wve"
)
DECODERS = (
    "pcm_u8,pcm_s8,pcm_s16le,pcm_s16be,pcm_u16le,pcm_u16be,pcm_s24le,pcm_s24be,pcm_s32le,pcm_s32be,"
    "pcm_f32le,pcm_f32be,pcm_f64le,pcm_f64be,pcm_dvd,pcm_bluray,"
    "flac,alac,wavpack,ape,tta,shorten,wmalossless,"
    "mp1,mp1float,mp2,mp2float,mp3,mp3float,aac,aac_latm,ac3,eac3,dca,opus,libopus,vorbis,wmav1,wmav2,wmapro,cook,"
    # Telephony, voice mail and dictation
    "pcm_mulaw,pcm_alaw,gsm,gsm_ms,amrnb,amrwb,g722,g723_1,g726,g726le,g728,g729,ilbc,speex,qcelp,evrc,"
    "siren,msnsiren,truespeech,dss_sp,nellymoser,wmavoice,sipr,acelp.kelvin,real_144,real_288,"
    "adpcm_ms,adpcm_ima_wav,adpcm_ima_qt,adpcm_ima_oki,adpcm_yamaha,adpcm_swf,adpcm_ct,adpcm_sanyo"
)


class RawFormat(NamedTuple):
    decoder: str
    frame_bytes: int = 1
    rate_hz: int | None = None  # the default rate, if the codec has one
    rate_is_fixed: bool = False
    bits_per_coded_sample: int = 0


# Not a `type` statement, which would add a named schema to the OpenAPI document.
Encoding = Literal[
    "mulaw", "alaw", "u8", "s8", "s16le", "s16be", "s24le", "s32le", "f32le", "gsm", "g722", "g726", "g726le", "g729",
    "vox",
]  # fmt: skip
RAW_FORMATS: dict[Encoding, RawFormat] = {
    "mulaw": RawFormat("pcm_mulaw", rate_hz=8000),
    "alaw": RawFormat("pcm_alaw", rate_hz=8000),
    "u8": RawFormat("pcm_u8"),
    "s8": RawFormat("pcm_s8"),
    "s16le": RawFormat("pcm_s16le", 2),
    "s16be": RawFormat("pcm_s16be", 2),
    "s24le": RawFormat("pcm_s24le", 3),
    "s32le": RawFormat("pcm_s32le", 4),
    "f32le": RawFormat("pcm_f32le", 4),
    "gsm": RawFormat("gsm", 33, 8000, rate_is_fixed=True),
    "g722": RawFormat("g722", 1, 16000, rate_is_fixed=True),  # SDP announces it as 8000
    "g726": RawFormat("g726", 1, 8000, rate_is_fixed=True, bits_per_coded_sample=4),
    "g726le": RawFormat("g726le", 1, 8000, rate_is_fixed=True, bits_per_coded_sample=4),
    "g729": RawFormat("g729", 10, 8000, rate_is_fixed=True),
    "vox": RawFormat("adpcm_ima_oki", rate_hz=8000),
}


class AudioOptions(BaseModel):
    model_config = ConfigDict(frozen=True)

    channel: int | None = Field(
        default=None,
        ge=0,
        description="The channel to use, counted from 0 through all audio tracks. "
        "Needed only where channels carry different people.",
    )
    encoding: Encoding | None = Field(
        default=None, description="The encoding of headerless mono audio. A file's own header takes precedence."
    )
    sample_rate: int | None = Field(
        default=None,
        ge=MIN_RATE_HZ,
        le=MAX_RATE_HZ,
        description="The rate of headerless audio in hertz. Required for linear PCM; telephony codecs have a default.",
    )
