"""Browser fixtures. They have module scope, because Playwright occupies the thread's event loop while it runs."""

import os
import shutil

import numpy as np
import pytest

from earmark.audio.decode import decode_audio
from tests.harness.audio_files import encode_wav
from tests.harness.browser import TIMEOUT_MS, launch_chromium, sign_in


@pytest.fixture(scope="module")
def microphone_path(tmp_path_factory):
    """The WAV file that Chromium's fake microphone plays."""
    return tmp_path_factory.mktemp("microphone") / "sound.wav"


@pytest.fixture(scope="session")
def concatenate_audio():
    return lambda *paths: encode_wav(
        np.concatenate([decode_audio(path.read_bytes()).get_utterance().samples for path in paths])
    )


@pytest.fixture(scope="module")
def browser_page(microphone_path):
    if not shutil.which("chromium"):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("chromium is not on the PATH")
    with launch_chromium(microphone_path) as browser:
        page = browser.new_page(reduced_motion="reduce")
        page.set_default_timeout(TIMEOUT_MS)
        yield page


@pytest.fixture(scope="module")
def console_http(neural):
    """The admin's client of the service whose console is tested. A module overrides it to use another service."""
    return neural


@pytest.fixture
def page(browser_page, console_http):
    """A signed-out page. A script error, a CSP violation or a request to another origin fails the test."""
    errors, allowed_prefixes = [], (str(console_http.base_url), "blob:", "data:")
    listeners = {
        "pageerror": lambda error: errors.append(error.stack),
        "console": lambda message: (
            message.type == "error" and "Failed to load" not in message.text and errors.append(message.text)
        ),
        "request": lambda request: request.url.startswith(allowed_prefixes) or errors.append(request.url),
    }
    for event, listener in listeners.items():
        browser_page.on(event, listener)
    browser_page.context.grant_permissions(["microphone"])
    yield browser_page
    browser_page.evaluate("sessionStorage.clear()")
    browser_page.goto("about:blank")
    for event, listener in listeners.items():
        browser_page.remove_listener(event, listener)
    assert not errors


@pytest.fixture
def open_console(page, console_http):
    """A function that signs in at a URL fragment such as `group?group=name`, by default with the admin key."""
    admin_key = console_http.headers["Authorization"].removeprefix("Bearer ")
    return lambda fragment, key=admin_key: sign_in(page, f"{console_http.base_url}/#{fragment}", key)
