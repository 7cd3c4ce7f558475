"""Verifies the HTTP message signature (RFC 9421) of an AudioHook handshake."""

import base64
from dataclasses import dataclass
from datetime import timedelta

from fastapi import WebSocket
from http_message_signatures import HTTPMessageSignaturesException, HTTPMessageVerifier, MappingKeyResolver, algorithms
from starlette.datastructures import Headers

from earmark.base.cache import ThreadSafeCache
from earmark.base.errors import ApiError, ErrorCode, StartupError
from earmark.base.settings import Settings
from earmark.state.app_state import AppState

SIGNED_COMPONENTS = (
    "@request-target",
    "@authority",
    "audiohook-organization-id",
    "audiohook-session-id",
    "audiohook-correlation-id",
    "x-api-key",
)
MAX_SIGNATURE_AGE = timedelta(seconds=10)  # the verifier adds 5 s of clock skew
MIN_NONCE_LENGTH = 22
MIN_SECRET_BYTES = 16


class UsedNonces(ThreadSafeCache[str, bool]):
    def __init__(self) -> None:
        super().__init__(max_size=100_000, ttl_s=3 * MAX_SIGNATURE_AGE.total_seconds())


@dataclass(frozen=True)
class _SignedRequest:
    url: str
    request_target: str
    headers: Headers
    method: str = "GET"


def decode_client_secrets(settings: Settings) -> list[bytes]:
    """Return the secrets of `audiohook_client_secret`, which lists two during a rotation."""
    setting = settings.audiohook_client_secret
    encoded_secrets = setting.get_secret_value().split(",") if setting else []
    try:
        client_secrets = [base64.b64decode(secret.strip(), validate=True) for secret in encoded_secrets]
    except ValueError:
        client_secrets = []
    if min(map(len, client_secrets), default=0) < MIN_SECRET_BYTES:
        raise StartupError(
            f"EARMARK_AUDIOHOOK_CLIENT_SECRET must be at least {MIN_SECRET_BYTES} bytes in Base64. "
            "Generate one with: openssl rand -base64 32"
        )
    return client_secrets


def verify_signature(state: AppState, socket: WebSocket) -> None:
    """Raise `unauthorized` unless the handshake has a recent, unused signature by a client secret."""
    headers, scope = socket.headers, socket.scope
    target = b"?".join(filter(None, [scope["raw_path"], scope["query_string"]])).decode("latin-1")
    request = _SignedRequest(f"https://{headers.get('host', '')}{target}", target, headers)
    for client_secret in decode_client_secrets(state.settings):
        key_resolver = MappingKeyResolver(public_keys={headers.get("x-api-key", ""): client_secret}, private_keys={})
        verifier = HTTPMessageVerifier(signature_algorithm=algorithms.HMAC_SHA256, key_resolver=key_resolver)
        try:
            (result,) = verifier.verify(request, max_age=MAX_SIGNATURE_AGE, require_components=SIGNED_COMPONENTS)
        except HTTPMessageSignaturesException:
            continue
        used_nonces = state.get_component(UsedNonces)
        if result.nonce and len(result.nonce) >= MIN_NONCE_LENGTH and not used_nonces.get(result.nonce):
            used_nonces.put(result.nonce, True)
            return
    raise ApiError(
        ErrorCode.UNAUTHORIZED,
        "The AudioHook signature is missing, invalid, expired or reused. Check the client secret and this server's "
        "clock, and that no proxy changes the `Host` header or the path.",
    )
