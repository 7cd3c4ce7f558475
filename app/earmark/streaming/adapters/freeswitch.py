"""FreeSWITCH's `mod_audio_stream` and `mod_audio_fork`. Neither declares its audio format, so the query string does."""

from typing import Any, override

from earmark.audio.formats import AudioOptions
from earmark.streaming.adapters.base import TelephonyAdapter
from earmark.streaming.decoder import StreamDecoder

DEFAULT_RATE_HZ = 8000
FORMAT_REMEDY = "In FreeSWITCH, use the mix type `mono`, and put the stream's rate in the URL as `sample_rate`."


class FreeSwitchAdapter(TelephonyAdapter):
    @override
    async def receive_start(self) -> dict[str, Any]:
        """Read nothing: the metadata frame is optional, and has no fixed format."""
        options = AudioOptions(
            encoding=self._query.encoding or "s16le",
            sample_rate=self._query.sample_rate or DEFAULT_RATE_HZ,
            channel=self._query.channel,
        )
        self.decoder = StreamDecoder(options, FORMAT_REMEDY)
        return {}
