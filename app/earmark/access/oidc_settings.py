"""Configuration of staff sign-in, from EARMARK_OIDC_* environment variables."""

from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, SecretStr, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from earmark.access.principals import SCORES_PERMISSION, Grant, expand_scopes
from earmark.base.prefixed_settings import read_prefixed_settings
from earmark.schemas.access import GroupNames, Scope

ENV_PREFIX = "EARMARK_OIDC_"
LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")


def validate_secure_url(url: str) -> str:
    """Return `url` unchanged, because the provider compares it as a string."""
    parts = urlsplit(url)
    if not (parts.scheme == "https" and parts.hostname) and not (
        parts.scheme == "http" and parts.hostname in LOOPBACK_HOSTS
    ):
        raise ValueError("must be an https:// URL, or an http:// URL on localhost")
    if parts.query or parts.fragment:
        raise ValueError("must have no query or fragment")
    return url


type SecureUrl = Annotated[str, AfterValidator(validate_secure_url)]


class RolePermissions(BaseModel):
    model_config = ConfigDict(extra="forbid")  # a misspelled `groups` must not grant access to all groups

    scopes: list[Scope] = Field(min_length=1)
    groups: GroupNames | None = None
    scores: bool = False

    def to_grant(self) -> Grant:
        permissions: set[str] = set(expand_scopes(self.scopes))
        if self.scores or "analyst" in permissions:  # decision records contain scores
            permissions.add(SCORES_PERMISSION)
        return Grant(frozenset(permissions), None if self.groups is None else frozenset(self.groups))


class OidcSettings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix=ENV_PREFIX, env_ignore_empty=True, hide_input_in_errors=True)

    issuer: SecureUrl | None = None
    client_id: str | None = None
    client_secret: SecretStr | None = None
    console_url: SecureUrl | None = None
    roles: dict[str, RolePermissions] = {}
    roles_claim: str = "roles"
    scope: str = "profile email"
    provider_name: str = Field("single sign-on", max_length=64)
    session_hours: float = Field(8, gt=0, le=168)
    calls_per_minute: int = Field(6000, ge=1)

    @model_validator(mode="after")
    def _validate_required_settings(self) -> Self:
        required_names = ("issuer", "client_id", "console_url", "roles")
        missing_names = [name for name in required_names if not getattr(self, name)]
        if 0 < len(missing_names) < len(required_names):
            raise ValueError(f"{missing_names[0].upper()} is required for staff sign-in")
        return self


def read_oidc_settings() -> OidcSettings:
    return read_prefixed_settings(OidcSettings, "ROLES")
