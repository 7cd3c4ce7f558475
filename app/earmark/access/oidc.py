"""The OpenID Connect relying party: the authorization code flow with PKCE, on Authlib.

Between the two steps, the browser holds the attempt's state, nonce and PKCE verifier, encrypted. Any replica can
therefore complete an attempt, and only for the browser tab that began it.
"""

import base64
import hmac
import json
import logging
import re
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import httpx2
from authlib.common.errors import AuthlibBaseError
from authlib.integrations.starlette_client import OAuth, StarletteOAuth2App
from cachetools import TTLCache
from cryptography.fernet import Fernet, InvalidToken
from fastapi.concurrency import run_in_threadpool
from joserfc.errors import JoseError

from earmark.access.oidc_settings import OidcSettings
from earmark.access.principals import make_forbidden_error
from earmark.access.staff import Identity
from earmark.base.errors import ApiError, ErrorCode
from earmark.schemas.access import SignInAttempt, SignInCallback
from earmark.state.app_state import AppState

log = logging.getLogger(__name__)
ATTEMPT_TTL_S = 900
METADATA_TTL_S = 3600  # bounds how long a signing key that the provider has withdrawn is accepted
PROVIDER_TIMEOUT_S = 10
MAX_CONCURRENT_REQUESTS = 32  # per process; sign-in is unauthenticated, and waits for the provider
MAX_NAME_PART_LENGTH = 62  # so that "Name <login>" has at most the 128 characters of a key's name


class ProviderConnection:
    """One process's client, which caches the provider's discovery document and signing keys."""

    def __init__(self) -> None:
        self._clients: TTLCache[str | None, StarletteOAuth2App] = TTLCache(1, METADATA_TTL_S)
        self._request_count = 0

    @contextmanager
    def acquire_client(self, settings: OidcSettings) -> Iterator[StarletteOAuth2App]:
        """Yield the client, and convert its errors to `ApiError`. Use it on the event loop only."""
        if self._request_count >= MAX_CONCURRENT_REQUESTS:
            raise ApiError(ErrorCode.OVERLOADED, "Too many people are signing in. Try again.")
        if not (client := self._clients.get(settings.issuer)):
            client = self._clients[settings.issuer] = _create_client(settings)
        self._request_count += 1
        try:
            yield client
        except (AuthlibBaseError, JoseError) as error:
            log.warning("Staff sign-in failed: %s", error)
            detail = f"The sign-in was not accepted ({error.error}). Try again, or ask an administrator."
            raise ApiError(ErrorCode.UNAUTHORIZED, detail) from None
        except (httpx2.HTTPError, json.JSONDecodeError) as error:
            log.warning("The request to EARMARK_OIDC_ISSUER failed: %r", error)
            detail = "Earmark cannot reach the identity provider. Try again, or use an API key."
            raise ApiError(ErrorCode.INTERNAL_ERROR, detail, status=502) from None
        finally:
            self._request_count -= 1


def _create_client(settings: OidcSettings) -> StarletteOAuth2App:
    scope = " ".join(dict.fromkeys(["openid", *settings.scope.split()]))
    client = OAuth().register(
        "staff",
        client_id=settings.client_id,
        client_secret=settings.client_secret and settings.client_secret.get_secret_value(),
        server_metadata_url=f"{str(settings.issuer).rstrip('/')}/.well-known/openid-configuration",
        client_kwargs={"scope": scope, "code_challenge_method": "S256", "timeout": PROVIDER_TIMEOUT_S},
    )
    client.jwks_refresh_interval = 0  # ID tokens come from the provider alone, so an unknown key means a rotation
    return client


async def _create_attempt_cipher(state: AppState) -> Fernet:
    return Fernet(base64.urlsafe_b64encode(await run_in_threadpool(state.cipher.compute_hmac, b"sign-in attempt key")))


async def begin_sign_in(state: AppState, *, reauthenticate: bool) -> SignInAttempt:
    settings = state.get_component(OidcSettings)
    with state.get_component(ProviderConnection).acquire_client(settings) as client:
        parameters = {"prompt": "login"} if reauthenticate else {}
        attempt = await client.create_authorization_url(settings.console_url, **parameters)
    url = attempt.pop("url")
    cipher = await _create_attempt_cipher(state)
    return SignInAttempt(authorization_url=url, attempt=cipher.encrypt(json.dumps(attempt).encode()).decode())


async def fetch_identity(state: AppState, callback: SignInCallback) -> Identity:
    """Redeem the authorization code in `callback`, and return the identity in the validated ID token."""
    settings, cipher = state.get_component(OidcSettings), await _create_attempt_cipher(state)
    invalid_attempt_error = ApiError(ErrorCode.UNAUTHORIZED, "This sign-in has expired or began elsewhere. Try again.")
    try:
        attempt = json.loads(cipher.decrypt(callback.attempt.encode(), ATTEMPT_TTL_S))
    except InvalidToken:
        raise invalid_attempt_error from None
    if not hmac.compare_digest(attempt["state"].encode(), callback.state.encode()):
        raise invalid_attempt_error
    with state.get_component(ProviderConnection).acquire_client(settings) as client:
        token = await client.fetch_access_token(
            settings.console_url, code=callback.code, code_verifier=attempt["code_verifier"]
        )
        if not (id_claims := await client.parse_id_token(token, attempt["nonce"])):
            raise ApiError(ErrorCode.UNAUTHORIZED, "The identity provider sent no ID token.")
        claims = dict(id_claims)
        # A provider may leave the claims of a scope out of the ID token, as Okta does.
        is_incomplete = find_claim(claims, settings.roles_claim) is None or not _get_login(claims)
        if is_incomplete and "userinfo_endpoint" in client.server_metadata:
            claims = await client.userinfo(token=token | {"userinfo": id_claims}) | claims
    return parse_identity(settings, claims)


def find_claim(claims: Mapping[str, Any], path: str) -> Any:
    """Return the claim at the dotted `path`, or None. A name may itself contain dots, as a URL or client ID does."""
    if path in claims:
        return claims[path]
    for name, value in claims.items():
        if path.startswith(f"{name}.") and isinstance(value, Mapping):
            return find_claim(value, path.removeprefix(f"{name}."))
    return None


def parse_identity(settings: OidcSettings, claims: Mapping[str, Any]) -> Identity:
    value = find_claim(claims, settings.roles_claim)
    if value is None:
        log.warning(
            "The provider sent no %r claim (EARMARK_OIDC_ROLES_CLAIM): %s", settings.roles_claim, sorted(claims)
        )
        if settings.roles_claim in claims.get("_claim_names", ()):  # Entra ID's overage claim, above 200 groups
            raise make_forbidden_error(
                "You are in too many groups for the identity provider to list them. "
                "Ask an administrator to use app roles, or to send only the groups assigned to Earmark."
            )
    roles = frozenset(role for role in (value if isinstance(value, list) else [value]) if isinstance(role, str))
    login = _sanitize_name(_get_login(claims) or claims["sub"])
    name = _sanitize_name(claims.get("name") or "") or login
    return Identity(str(settings.issuer), claims["sub"], f"{name} <{login}>", roles)


def _get_login(claims: Mapping[str, Any]) -> str | None:
    return claims.get("preferred_username") or claims.get("email")


def _sanitize_name(value: object) -> str:
    """Remove what a `Name` cannot contain, and what would let a person's own profile imitate another's login."""
    text = "".join(char if char.isprintable() else " " for char in unicodedata.normalize("NFC", str(value)))
    return re.sub(r"[\s/<>]+", " ", text).strip()[:MAX_NAME_PART_LENGTH]
