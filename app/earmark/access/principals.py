"""The authenticated identity of a request, and its permissions."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Self, get_args

from earmark.base.errors import ApiError, ErrorCode
from earmark.base.ids import Id
from earmark.schemas.access import ActorType, Scope

# On a route without a group, these scopes give access to the whole deployment.
DEPLOYMENT_WIDE_SCOPES: tuple[Scope, ...] = ("admin", "metrics")
ADMIN_KEY_NAME = "admin"
SCORES_PERMISSION = "scores"


def make_forbidden_error(detail: str) -> ApiError:
    return ApiError(ErrorCode.FORBIDDEN, detail)


def make_unauthorized_error() -> ApiError:
    return ApiError(ErrorCode.UNAUTHORIZED, "Send a valid API key as `Authorization: Bearer KEY`.")


def expand_scopes(scopes: Collection[str]) -> list[Scope]:
    """Return `scopes` in their declared order, with those that `admin` includes."""
    return [scope for scope in get_args(Scope) if scope in scopes or "admin" in scopes]


@dataclass(frozen=True)
class Grant:
    """The permissions that one of a person's roles gives."""

    permissions: frozenset[str]  # expanded scopes, and `SCORES_PERMISSION`
    groups: frozenset[str] | None  # None means all groups


@dataclass(frozen=True)
class Principal:
    """An authenticated API key or person. The field defaults describe the admin key."""

    key_id: Id | None = None  # a person's ID too, so that records and limits apply per person
    name: str = ADMIN_KEY_NAME
    scopes: frozenset[str] = frozenset({"admin"})
    groups: frozenset[str] | None = None  # None means all groups
    can_view_scores: bool = True
    calls_per_minute: int | None = None
    grants: tuple[Grant, ...] = ()  # a person has at least one, and a key none

    @property
    def actor_type(self) -> ActorType:
        if self.key_id:
            return "person" if self.grants else "key"
        return "admin" if self.name == ADMIN_KEY_NAME else "system"

    @property
    def is_admin(self) -> bool:
        return "admin" in self.scopes

    def has_scope(self, scope: Scope) -> bool:
        return self.is_admin or scope in self.scopes

    def get_permissions_by_group(self) -> dict[str | None, frozenset[str]]:
        """Return what `grants` permit in each group that they name, and under None in every group."""
        permissions_by_group: dict[str | None, frozenset[str]] = {None: frozenset()}
        for grant in self.grants:
            for group in grant.groups or [None]:
                permissions_by_group[group] = permissions_by_group.get(group, frozenset()) | grant.permissions
        return {group: permissions | permissions_by_group[None] for group, permissions in permissions_by_group.items()}

    def select_permissions(self, group: str | None, route_scopes: Collection[str] = ()) -> Self:
        """Return the principal for a request to `group`, or to a route without one that accepts any of `route_scopes`.

        A person's roles may give different scopes in different groups, and one role's scopes must not apply to
        another's groups. The result therefore has only the groups in which its scopes hold.
        """
        if not self.grants:
            return self
        by_group = self.get_permissions_by_group()
        if group is not None:
            permissions = by_group.get(group, by_group[None])
            groups = {name for name, granted in by_group.items() if granted and granted >= permissions}
        elif groups := {name for name, granted in by_group.items() if not granted.isdisjoint(route_scopes)}:
            granted_sets = [by_group[name] for name in groups]
            permissions = frozenset.intersection(*granted_sets)
            permissions |= frozenset.union(*granted_sets).intersection(route_scopes)
        else:
            permissions = frozenset()
        return replace(
            self,
            scopes=permissions - {SCORES_PERMISSION},
            groups=None if None in groups else frozenset(filter(None, groups)),
            can_view_scores=SCORES_PERMISSION in permissions,
        )

    def can_access_group(self, group: str) -> bool:
        """A person also has access where a role shows scores, since those disclose the group's speakers."""
        if self.groups is None or group in self.groups:
            return True
        return bool(self.grants) and self.select_permissions(group).can_view_scores

    def require_scope(self, scope: Scope, group: str | None = None) -> None:
        """Raise `forbidden` unless the key has `scope` in `group`."""
        self.require_any_scope((scope,), group)

    def require_any_scope(self, scopes: tuple[Scope, ...], group: str | None) -> None:
        if self.grants and group is not None:  # `group` may differ from the request's, as a watchlist does
            if self.select_permissions(group).scopes.isdisjoint(scopes):
                detail = f"This request requires a role with the scope {' or '.join(scopes)} in the group {group!r}."
                raise make_forbidden_error(detail)
            return
        credential = "role" if self.grants else "key"
        if not self.is_admin and self.scopes.isdisjoint(scopes):
            raise make_forbidden_error(f"This request requires a {credential} with the scope {' or '.join(scopes)}.")
        if self.groups is None:
            return
        if group is None and all(scope in DEPLOYMENT_WIDE_SCOPES for scope in scopes):
            raise make_forbidden_error(f"This request requires a {credential} that is not limited to groups.")
        if group is not None and not self.can_access_group(group):
            raise make_forbidden_error(f"This key has no access to the group {group!r}.")

    def check_false_match_rate(self, group_rate: float, requested_rate: float | None) -> None:
        """Raise `forbidden` if a non-admin key requests a rate above `group_rate`."""
        if requested_rate and requested_rate > group_rate and not self.is_admin:
            detail = f"Only an admin key may request a `false_match_rate` above {group_rate}; got {requested_rate}."
            raise make_forbidden_error(detail)


def create_adapter_principal(adapter_name: str, group: str) -> Principal:
    """Return the principal of a telephony peer that its adapter authenticated without an API key."""
    scopes = frozenset({"identify", "enrol"})
    return Principal(name=f"({adapter_name})", scopes=scopes, groups=frozenset({group}), can_view_scores=False)
