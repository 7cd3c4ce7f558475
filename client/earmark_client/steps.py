"""The I/O steps that an operation yields, for `Client` or `AsyncClient` to perform."""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from inspect import Parameter, signature
from typing import IO, Any

from earmark_client.options import Audio


@dataclass(frozen=True)
class SendRequest:
    """Results in a successful `httpx.Response`."""

    method: str
    path: str
    arguments: Mapping[str, Any] = field(default_factory=dict)  # of httpx's `request`
    allows_retry: bool = True
    output: IO[bytes] | None = None  # receives the body in chunks, which the response then lacks


@dataclass(frozen=True)
class ReadFiles:
    """Results in the value of `read_audio_files`."""

    files: Sequence[Audio]


@dataclass(frozen=True)
class Sleep:
    duration_s: float


type Step = SendRequest | ReadFiles | Sleep
type Operation[T] = Generator[Step, Any, T]


def copy_signature(operation: Callable[..., object], method: Any) -> None:
    """Give `method` the name, docstring and parameters of `operation`, for `help` and `create_autospec`."""
    operation_signature = signature(operation)
    method.__name__ = method.__qualname__ = operation.__name__
    method.__doc__ = operation.__doc__
    method.__signature__ = operation_signature.replace(
        parameters=[Parameter("self", Parameter.POSITIONAL_ONLY), *operation_signature.parameters.values()],
        return_annotation=operation_signature.return_annotation.__args__[0],
    )
