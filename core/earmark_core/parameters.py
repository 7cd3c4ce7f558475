"""User-settable parameters, declared as fields of frozen dataclasses.

The service validates types, bounds and unknown names from these declarations. A constraint on several parameters
belongs in `__post_init__`, which raises ValueError.
"""

from dataclasses import dataclass, field
from typing import Any, ClassVar


@dataclass(frozen=True, kw_only=True)
class Parameters:
    """Base class of parameter dataclasses. Pydantic validation rejects unknown fields and non-finite numbers."""

    __pydantic_config__: ClassVar[dict[str, Any]] = {"extra": "forbid", "allow_inf_nan": False}


def bounded_field[T](default: T, minimum: float, maximum: float, description: str) -> T:
    """Declare a numeric dataclass field with bounds.

    Parameters
    ----------
    default : int or float
    minimum, maximum : float
        Inclusive bounds.
    description : str
        Shown to users.
    """
    return field(default=default, metadata={"ge": minimum, "le": maximum, "description": description})


def option_field[T](default: T, description: str) -> T:
    """Declare a dataclass field without bounds, such as a flag or a `Literal`.

    Parameters
    ----------
    default : object
        Must be immutable.
    description : str
        Shown to users.
    """
    return field(default=default, metadata={"description": description})
