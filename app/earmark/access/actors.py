"""The names and types of the keys and people that audit events and decision records refer to."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from earmark.access.principals import ADMIN_KEY_NAME, Principal
from earmark.base.ids import Id
from earmark.db.tables.access import ApiKey, StaffMember
from earmark.schemas.access import ActorType
from earmark.state.app_state import AppState


@dataclass(frozen=True)
class Actor:
    name: str
    type: ActorType


def decrypt_member_name(state: AppState, member: StaffMember) -> str:
    return state.cipher.decrypt_value(member.name, member.id).decode()


def load_actors(state: AppState, session: Session, key_ids: Iterable[Id | None]) -> dict[Id | None, Actor]:
    """Return the actor of each known ID in `key_ids`, and the admin key under None."""
    ids = set(filter(None, key_ids))
    actors: dict[Id | None, Actor] = {None: Actor(ADMIN_KEY_NAME, "admin")}
    for key_id, name in session.execute(select(ApiKey.id, ApiKey.name).where(ApiKey.id.in_(ids))):
        actors[key_id] = Actor(name, "key")
    for member in session.scalars(select(StaffMember).where(StaffMember.id.in_(ids))):
        actors[member.id] = Actor(decrypt_member_name(state, member), "person")
    return actors


def get_actor_type(actors: Mapping[Id | None, Actor], key_id: Id | None, name: str) -> ActorType:
    """Return the type of an audit event's actor. Keys are never deleted, so an ID not in `actors` is a person's."""
    if key_id is None:
        return Principal(name=name).actor_type
    return actors[key_id].type if key_id in actors else "person"
