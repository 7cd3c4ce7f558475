"""Asterisk's `chan_websocket`: https://docs.asterisk.org/Configuration/Channel-Drivers/WebSocket/"""

import json
import re
from typing import Any, Literal, override

from pydantic import BaseModel

from earmark.audio.formats import AudioOptions
from earmark.streaming.adapters.base import TelephonyAdapter
from earmark.streaming.decoder import StreamDecoder
from earmark.streaming.transport import make_malformed_frame_error, parse_frame

FORMATS = {
    "ulaw": AudioOptions(encoding="mulaw"),
    "alaw": AudioOptions(encoding="alaw"),
    "g722": AudioOptions(encoding="g722"),
    "slin": AudioOptions(encoding="s16le", sample_rate=8000),
    **{
        f"slin{rate_hz // 1000}": AudioOptions(encoding="s16le", sample_rate=rate_hz)
        for rate_hz in (12000, 16000, 24000, 32000, 44100, 48000, 96000, 192000)
    },
}
FORMAT_REMEDY = "In Asterisk, add the option `c(slin)` to `Dial(WebSocket/...)`."


class _MediaStart(BaseModel):
    event: Literal["MEDIA_START"]
    format: str
    channel_id: str | None = None  # absent from the driver's first releases


class AsteriskAdapter(TelephonyAdapter):
    @override
    async def receive_start(self) -> dict[str, Any]:
        frame = await self._receive_frame()
        if isinstance(frame, str) and frame.startswith("MEDIA_START "):  # the plain-text format, `key:value ...`
            frame = json.dumps(dict(re.findall(r" (\w+):(\S*)", frame), event="MEDIA_START"))
        start = parse_frame(_MediaStart, frame, "Asterisk's `MEDIA_START` first")
        if start.format not in FORMATS:
            raise make_malformed_frame_error(f"The format {start.format[:20]!r} is not supported. {FORMAT_REMEDY}")
        self.decoder = StreamDecoder(FORMATS[start.format], FORMAT_REMEDY)
        return {"call_id": start.channel_id} if start.channel_id else {}
