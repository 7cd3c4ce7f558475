"""Options shared by several commands. They are plain aliases because Typer does not resolve `type` statements."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

DEFAULT_URL = "http://127.0.0.1:8000"
DEFAULT_GROUP = "default"

Paths = Annotated[list[Path], Argument(exists=True, help="Audio files, or directories of them.")]
Url = Annotated[str, Option(envvar="EARMARK_URL", help="The service's address.")]
Key = Annotated[str | None, Option(envvar="EARMARK_API_KEY", help="The API key.")]
Group = Annotated[str, Option("--group", "-g", envvar="EARMARK_GROUP", help="The group of speakers.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Channel = Annotated[int | None, Option(min=0, help="The channel to use, from 0, where channels differ.")]
Encoding = Annotated[str | None, Option(help="For headerless audio: mulaw, alaw, s16le, gsm, ...")]
SampleRate = Annotated[int | None, Option(help="For headerless audio, in hertz.")]
Engine = Annotated[str | None, Option(help="auto, neural, builtin, or a classifier such as advqsi.")]
FalseMatchRate = Annotated[
    float | None, Option(min=1e-6, max=0.5, help="The fraction of impostor calls that may match.")
]
LeaveOut = Annotated[str | None, Option(metavar="[GROUP/]SPEAKER", help="An enrolled agent whose speech is removed.")]
