"""The `listen` verb of jambonz: https://docs.jambonz.org/verbs/verbs/listen"""

from typing import Any, Literal, override

from pydantic import BaseModel, Field

from earmark.audio.formats import MAX_RATE_HZ, MIN_RATE_HZ, AudioOptions
from earmark.streaming.adapters.base import TelephonyAdapter
from earmark.streaming.decoder import StreamDecoder
from earmark.streaming.transport import parse_frame

FORMAT_REMEDY = "In jambonz, do not override `sampleRate` or `mixType` in `metadata`."


class _Metadata(BaseModel):
    rate_hz: int = Field(alias="sampleRate", ge=MIN_RATE_HZ, le=MAX_RATE_HZ)
    mix_type: Literal["mono"] = Field(alias="mixType")  # `mixed` and `stereo` include the other party
    call_sid: str | None = Field(None, alias="callSid")


class JambonzAdapter(TelephonyAdapter):
    @override
    async def receive_start(self) -> dict[str, Any]:
        metadata = parse_frame(_Metadata, await self._receive_frame(), "the metadata of jambonz's `listen` first")
        self.decoder = StreamDecoder(AudioOptions(encoding="s16le", sample_rate=metadata.rate_hz), FORMAT_REMEDY)
        return {"call_id": metadata.call_sid} if metadata.call_sid else {}
