"""A speaker's consent and expiry."""

from earmark.access.principals import Principal, make_forbidden_error
from earmark.base.clock import get_utc_now
from earmark.base.errors import ApiError, ErrorCode
from earmark.db.tables.groups import Group
from earmark.db.tables.speakers import Speaker
from earmark.schemas.groups import GroupSettings
from earmark.schemas.speakers import Terms


def apply_consent_terms(
    principal: Principal, group: Group, speaker: Speaker, terms: Terms, *, is_new: bool = False
) -> list[str]:
    """Apply the fields set in `terms` and return the names of those that changed. `group` must be locked."""
    updates = terms.model_dump(include=set(Terms.model_fields) & terms.model_fields_set)
    if "consent" in updates and "consented_at" not in updates and terms.consent != speaker.consent:
        updates["consented_at"] = get_utc_now() if terms.consent else None
    if expiry := terms.expires_at:
        if expiry <= get_utc_now():
            raise ApiError(ErrorCode.ALREADY_EXPIRED, f"`expires_at` is in the past: {expiry:%Y-%m-%d %H:%M:%S} UTC.")
        if not (is_new or principal.is_admin or (speaker.expires_at and speaker.expires_at <= expiry)):
            raise make_forbidden_error("Only an admin key may set an earlier `expires_at`: expiry erases the speaker.")
        group.next_expiry_at = min(expiry, group.next_expiry_at or expiry)
    changed_fields = [field for field, value in updates.items() if value != getattr(speaker, field)]
    for field in changed_fields:
        setattr(speaker, field, updates[field])
    return changed_fields


def has_consent(speaker: Speaker) -> bool:
    return bool(speaker.consent and speaker.consent.strip())


def enforce_consent(group: Group, speaker: Speaker) -> None:
    """Raise `consent_required` if `group` requires consent and `speaker` has none."""
    if GroupSettings(**group.settings).require_consent and not has_consent(speaker):
        detail = (
            f"Group {group.name!r} has `require_consent`. Set `consent` for {speaker.name!r}; "
            "to withdraw it, erase the speaker."
        )
        raise ApiError(ErrorCode.CONSENT_REQUIRED, detail)
