"""Schemas of API keys and staff sessions."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from earmark.base.ids import Id
from earmark.schemas.groups import Name

Scope = Literal["identify", "enrol", "admin", "metrics", "analyst"]
ActorType = Literal["admin", "key", "person", "system"]
GroupNames = Annotated[list[Name], Field(min_length=1, max_length=1000)]


class Permissions(BaseModel):
    name: Name = Field(description="The key's holder, as shown in the audit log", examples=["ivr"])
    scopes: list[Scope] = Field(min_length=1, max_length=4, description="`admin` includes the others")
    groups: GroupNames | None = Field(None, description="The groups that the key may use; null for all")
    scores: bool = Field(False, description="Whether the key sees candidates and scores, and may choose the engine")
    calls_per_minute: Annotated[int, Field(ge=1, le=10_000_000)] | None = Field(
        6000, description="The rate limit across all replicas; null for no limit"
    )


class KeyRequest(Permissions):
    model_config = ConfigDict(
        extra="forbid",  # a misspelled `groups` must not grant access to all groups
        json_schema_extra={"examples": [{"name": "ivr", "scopes": ["identify"], "groups": ["customers"]}]},
    )


class OwnKey(Permissions):
    id: Id | None = Field(description="The key's or the person's ID; null for the deployment's admin key")
    actor_type: ActorType = Field(description="`person` for a member of staff who signed in")
    effective_scopes: list[Scope] = Field(
        description="The scopes that hold in all of `groups`, with every scope that `admin` includes"
    )
    group_scopes: dict[str, list[Scope]] = Field(
        description="A person's effective scopes in each group that one of their roles names; empty for a key"
    )


class KeyState(Permissions):
    model_config = ConfigDict(from_attributes=True)

    id: Id
    created_at: datetime
    revoked_at: datetime | None


class NewKey(KeyState):
    key: str = Field(description="The secret, which only this response contains")


class Keys(BaseModel):
    keys: list[KeyState]


class IdentityProvider(BaseModel):
    name: str | None = Field(description="Null if staff sign-in is not configured")


class SignInRequest(BaseModel):
    reauthenticate: bool = Field(False, description="Whether the provider must ask for credentials again")


class SignInAttempt(BaseModel):
    authorization_url: str
    attempt: str = Field(description="The encrypted state, nonce and PKCE verifier")


class SignInCallback(BaseModel):
    attempt: str = Field(max_length=2048)
    state: str = Field(max_length=256)
    code: str = Field(min_length=1, max_length=8192)


class NewSession(BaseModel):
    token: str = Field(description="A bearer token, accepted wherever an API key is")
    expires_at: datetime
