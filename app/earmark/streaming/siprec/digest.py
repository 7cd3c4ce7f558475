"""The server side of SIP digest authentication (RFC 3261 §22)."""

import hmac
import secrets
import time

from aiosipua import AuthChallenge, SipDigestAuth, SipRequest, parse_auth, stringify_auth
from aiosipua.auth import build_credentials
from cachetools import TTLCache

from earmark.streaming.siprec.messages import SipError

REALM = "earmark"
NONCE_TTL_S = 60
MAX_USED_NONCES = 100_000


class DigestAuthenticator:
    """Nonces are signed, so a challenge needs no stored state. Each response is accepted once."""

    def __init__(self, username: str, password: str) -> None:
        self._credentials = SipDigestAuth(username, password)
        self._signing_key = secrets.token_bytes(32)
        self._used_responses: TTLCache[str, bool] = TTLCache(MAX_USED_NONCES, NONCE_TTL_S)

    def authenticate_request(self, request: SipRequest, host: str) -> None:
        """Raise `SipError` unless `request` answers a challenge that was recently sent to `host`."""
        authorizations = (parse_auth(value, credentials=True) for value in request.headers.get("authorization"))
        parameters = next((entry.params for entry in authorizations if entry.params.get("realm") == REALM), None)
        if parameters is None:
            raise self._create_challenge(host, is_stale=False)
        response = parameters.get("response", "").lower()
        if not hmac.compare_digest(response.encode(), self._compute_response(request.method, parameters).encode()):
            raise SipError(403, "The digest username or password is wrong.")
        if not self._is_current_nonce(parameters["nonce"], host) or response in self._used_responses:
            raise self._create_challenge(host, is_stale=True)
        self._used_responses[response] = True

    def _compute_response(self, method: str, parameters: dict[str, str]) -> str:
        challenge = {name: value for name, value in parameters.items() if name in ("realm", "nonce", "qop")}
        try:
            expected = build_credentials(
                self._credentials,
                AuthChallenge("Digest", challenge),
                method,
                parameters.get("uri", ""),
                nonce_count=int(parameters.get("nc", "1"), 16),
                cnonce=parameters.get("cnonce", ""),
            )
        except ValueError:
            expected = None
        if not expected:
            raise SipError(400, "The Authorization header is malformed.")
        return expected.params["response"]

    def _sign_nonce(self, payload: str, host: str) -> str:
        return f"{payload}.{hmac.digest(self._signing_key, f'{payload}/{host}'.encode(), 'sha256')[:16].hex()}"

    def _is_current_nonce(self, nonce: str, host: str) -> bool:
        payload = nonce.rpartition(".")[0]
        if not hmac.compare_digest(nonce.encode(), self._sign_nonce(payload, host).encode()):
            return False
        return time.monotonic() - int(payload.partition(".")[0]) < NONCE_TTL_S

    def _create_challenge(self, host: str, *, is_stale: bool) -> SipError:
        nonce = self._sign_nonce(f"{int(time.monotonic())}.{secrets.token_hex(8)}", host)
        parameters = {"realm": REALM, "nonce": nonce, "algorithm": "MD5", "qop": "auth"}
        challenge = AuthChallenge("Digest", parameters | ({"stale": "true"} if is_stale else {}))
        return SipError(401, "Credentials are required.", {"WWW-Authenticate": stringify_auth(challenge)})
