"""API keys and session tokens. Only their hashes are stored; they are random, so a fast hash is sufficient."""

import hashlib
import secrets

from earmark.access.principals import Principal
from earmark.base.cache import ThreadSafeCache
from earmark.base.ids import Id

PRINCIPAL_CACHE_TTL_S = 1  # also bounds how long another replica accepts a revoked token


class PrincipalCache(ThreadSafeCache[str | Id, Principal]):
    """Principals by token hash and by `key_id`."""

    def __init__(self) -> None:
        super().__init__(max_size=10_000, ttl_s=PRINCIPAL_CACHE_TTL_S)


def generate_token(prefix: str) -> str:
    return prefix + secrets.token_urlsafe(32)


def hash_token(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()
