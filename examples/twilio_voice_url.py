"""A Twilio voice URL that forks the audio of each incoming call to Earmark.

pip install fastapi uvicorn python-multipart twilio ./client
uvicorn --factory twilio_voice_url:create_app

It reads EARMARK_URL, EARMARK_API_KEY, EARMARK_GROUP, EARMARK_STREAM_URL (wss://YOUR-HOST/v1/calls/twilio),
TWILIO_AUTH_TOKEN and TWILIO_VOICE_URL (the URL exactly as it is configured at Twilio, with the method POST).
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from xml.etree.ElementTree import Element, SubElement, tostring

from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from twilio.request_validator import RequestValidator

from earmark_client import Client, ServiceError


def create_client(url: str, key: str) -> Client:
    """Create a client with a short timeout and no retries, because Twilio is waiting for the TwiML."""
    return Client(url, key, timeout_s=1, retry_for_s=0)


def build_twiml(earmark: Client, stream_url: str, group: str, call_sid: str, queue: str) -> str:
    """Register the call under the ID `call_sid`. The TwiML contains a call token, so serve it only to Twilio."""
    response = Element("Response")
    with suppress(ServiceError):  # the call is still enqueued
        token = earmark.register_call(group, call_id=call_sid)["token"]
        # <Start> forks the audio and continues. <Connect> would block the call until the stream ends.
        stream = SubElement(SubElement(response, "Start"), "Stream", url=stream_url, track="inbound_track")
        SubElement(stream, "Parameter", name="token", value=token)
    SubElement(response, "Enqueue").text = queue
    return tostring(response, encoding="unicode")


def create_app(environment: Mapping[str, str] = os.environ) -> FastAPI:
    if not (auth_token := environment["TWILIO_AUTH_TOKEN"]):
        raise ValueError("TWILIO_AUTH_TOKEN is empty, so anyone could compute the signature.")
    validator = RequestValidator(auth_token)
    voice_url = environment["TWILIO_VOICE_URL"]  # behind a proxy, the request's own URL is not the signed one
    stream_url, group = environment["EARMARK_STREAM_URL"], environment["EARMARK_GROUP"]
    earmark = create_client(environment["EARMARK_URL"], environment["EARMARK_API_KEY"])
    app = FastAPI(openapi_url=None)

    @app.post("/voice")
    async def answer_call(request: Request) -> Response:
        form = await request.form(max_files=0)
        if not validator.validate(voice_url, form, request.headers.get("x-twilio-signature", "")):
            return Response(status_code=403)
        twiml = await run_in_threadpool(build_twiml, earmark, stream_url, group, str(form["CallSid"]), "support")
        return Response(twiml, media_type="text/xml")

    return app
