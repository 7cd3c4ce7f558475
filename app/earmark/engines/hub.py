"""Resolution of a pretrained model's name to a file, on disk or on the Hugging Face hub."""

import hashlib
import os
import re
import sys
from concurrent.futures import CancelledError, Future
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event, Thread
from typing import Any, override
from urllib.parse import quote

from huggingface_hub import HfApi, constants, hf_hub_download
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils.tqdm import tqdm

DEFAULT_MODEL = (
    "csukuangfj/speaker-embedding-models/3dspeaker_speech_campplus_sv_zh_en_16k-common_advanced.onnx"
    "@0743f301363dec56491a490f6d6cbc9d67f9a3bf"
)
PINNED_SHA256 = {DEFAULT_MODEL: "aa3cfc16963a10586a9393f5035d6d6b57e98d358b347f80c2a30bf4f00ceba2"}
# A read-only models directory that belongs to the installation. No volume hides it, as one does the image's /data.
PREINSTALLED_MODELS_DIR = Path(sys.prefix, "share", "earmark", "models")
INACTIVITY_TIMEOUT_S = 10.0
REQUEST_TIMEOUT_S = 20
DOWNLOAD_CHUNK_BYTES = 2**15  # one chunk per INACTIVITY_TIMEOUT_S is the slowest transfer that succeeds
HUB_NAME_PATTERN = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(/(?P<file>[^@]+\.onnx))?(@(?P<revision>[\w./-]+))?")


class ModelUnavailableError(Exception):
    """A model file cannot be found or downloaded. The message names the cause."""


def resolve_model_path(name: str | None, models_dir: Path, *, download: bool = True) -> Path:
    """Return the file for `name`: a path, `owner/repo[/file.onnx][@revision]`, or None for the default model.

    A hub name is downloaded once, into `models_dir/hub`, so later commits to its repository do not change the model.
    A copy in `PREINSTALLED_MODELS_DIR` makes the download unnecessary.
    """
    name = name or DEFAULT_MODEL
    if os.path.isfile(local_path := os.path.expanduser(name)):  # noqa: PTH111, PTH113 (pathlib raises on odd names)
        return Path(local_path)
    name_match = HUB_NAME_PATTERN.fullmatch(name)
    if not name_match or name_match["repo"].endswith(".onnx"):
        raise ModelUnavailableError(f"{name} is neither a file nor a hub name such as owner/repo/file.onnx")
    path = models_dir / "hub" / (quote(name, safe="@") + ".onnx")
    try:
        for cached_path in (path, PREINSTALLED_MODELS_DIR / path.relative_to(models_dir)):
            if cached_path.is_file() and _has_valid_checksum(name, cached_path):
                return cached_path
        if not download:
            raise ModelUnavailableError("it has not been downloaded; run `earmark models pull`")
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=path.parent, ignore_cleanup_errors=True) as output_directory:
            downloaded_path = _download_with_timeout(name_match, output_directory)
            if not _has_valid_checksum(name, downloaded_path):
                raise ModelUnavailableError(f"the download does not have the pinned SHA-256 {PINNED_SHA256[name]}")
            downloaded_path.replace(path)
    except Exception as error:  # file system, hub and HTTP client errors have no narrower common base class
        raise ModelUnavailableError(f"{name} is not available: {_format_download_error(error)}") from error
    return path


def _has_valid_checksum(name: str, path: Path) -> bool:
    return name not in PINNED_SHA256 or hashlib.sha256(path.read_bytes()).hexdigest() == PINNED_SHA256[name]


def _download_model(name_match: re.Match[str], output_directory: str, tqdm_class: type[tqdm]) -> Path:
    # The inactivity timeout needs frequent progress updates, but the library's default chunk is 10 MiB. Its Xet
    # backend is disabled because it starts native threads, and the server forks after the download.
    constants.DOWNLOAD_CHUNK_SIZE = DOWNLOAD_CHUNK_BYTES
    constants.HF_HUB_DISABLE_XET = True
    # These only end an abandoned request. The library would otherwise take them from the environment, unbounded.
    constants.HF_HUB_ETAG_TIMEOUT = constants.HF_HUB_DOWNLOAD_TIMEOUT = REQUEST_TIMEOUT_S
    endpoint = os.environ.get("HF_ENDPOINT", "").rstrip("/") or None
    repo, filename, revision = name_match.group("repo", "file", "revision")
    if not filename:
        repo_files = HfApi(endpoint).model_info(repo, revision=revision, timeout=REQUEST_TIMEOUT_S).siblings or []
        onnx_files = [entry.rfilename for entry in repo_files if entry.rfilename.endswith(".onnx")]
        if len(onnx_files) != 1:
            raise ModelUnavailableError(f"it has {len(onnx_files)} ONNX files, so name one, as in {repo}/FILE.onnx")
        filename = onnx_files[0]
    # Without `force_download`, the library retries a failed metadata request for minutes.
    downloaded_path = hf_hub_download(
        repo,
        filename,
        revision=revision,
        endpoint=endpoint,
        local_dir=output_directory,
        force_download=True,
        tqdm_class=tqdm_class,
    )
    return Path(downloaded_path)


def _download_with_timeout(name_match: re.Match[str], output_directory: str) -> Path:
    """Download on a daemon thread, which is abandoned after `INACTIVITY_TIMEOUT_S` without progress.

    The library's timeouts do not bound start-up: they exclude DNS lookups, a stalled transfer is retried five times,
    and a 429 response is retried after as long as its `Retry-After` asks.
    """
    result: Future[Path] = Future()
    has_progressed, is_abandoned = Event(), Event()

    class ProgressBar(tqdm):
        received_bytes = max_received_bytes = 0

        @override
        def update(self, n: Any = 1) -> Any:
            if is_abandoned.is_set():
                raise CancelledError
            self.received_bytes += n  # negative when the transfer restarts; repeated bytes are not progress
            if self.received_bytes > self.max_received_bytes:
                self.max_received_bytes = self.received_bytes
                has_progressed.set()
            return super().update(n)

    def run_download() -> None:
        try:
            result.set_result(_download_model(name_match, output_directory, ProgressBar))
        except Exception as error:
            result.set_exception(error)
        has_progressed.set()

    Thread(target=run_download, name="model-download", daemon=True).start()
    while has_progressed.wait(INACTIVITY_TIMEOUT_S):
        has_progressed.clear()
        if result.done():
            return result.result()
    is_abandoned.set()
    raise ModelUnavailableError(f"the download made no progress for {INACTIVITY_TIMEOUT_S:g} s")


def _format_download_error(error: BaseException) -> str:
    if isinstance(error, ValueError) and error.__cause__:  # the library's "Force download failed" wraps the cause
        error = error.__cause__
    if isinstance(error, HfHubHTTPError):
        return f"the hub responded with {error.response.status_code} {error.response.reason_phrase}"
    return " ".join(str(error).split())
