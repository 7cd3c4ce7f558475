import base64

import av
import numpy as np
import pytest

from earmark.cli.local_service import find_free_port
from tests.harness.audiohook import CLIENT_SECRET
from tests.harness.deployment import Deployment


@pytest.fixture(scope="session")
def deployment(tmp_path_factory):
    settings = {
        "TELEPHONY_ADAPTERS": "asterisk, audiohook,freeswitch,jambonz",
        "AUDIOHOOK_CLIENT_SECRET": f"{base64.b64encode(b'a new secret, in rotation').decode()},{CLIENT_SECRET}",
        "AUDIOSOCKET_PORT": str(find_free_port()),
    }
    with Deployment(tmp_path_factory.mktemp("adapters"), None, settings) as service:
        yield service


@pytest.fixture(scope="session")
def stream_client(new_alto_stream_client, deployment):
    with deployment.create_http_client() as http:
        yield new_alto_stream_client(http)


@pytest.fixture(scope="session")
def stream_url(stream_client):
    return f"ws{stream_client.url[4:]}{stream_client.group.url}/stream"


@pytest.fixture(scope="session")
def speech_pcm(alto_pcm):
    """Four seconds of the enrolled speaker."""
    return alto_pcm[: 4 * 16000]


@pytest.fixture(scope="session")
def speech_mulaw(speech_pcm):
    encoder = av.CodecContext.create("pcm_mulaw", "w")
    encoder.sample_rate, encoder.layout, encoder.format = 8000, "mono", "s16"
    frame = av.AudioFrame.from_ndarray(np.frombuffer(speech_pcm, "<i2")[None], "s16", "mono")
    frame.sample_rate = 8000
    return b"".join(map(bytes, encoder.encode(frame)))
