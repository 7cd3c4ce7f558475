"""The type of row identifiers."""

import uuid

Id = uuid.UUID  # never reused, so a cache key cannot collide with that of a later group
