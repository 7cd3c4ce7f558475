"""Terminal output: results on stdout, progress and warnings on stderr."""

import json
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column, Table

stdout_console = Console(markup=False, emoji=False, highlight=False)
stderr_console = Console(markup=False, emoji=False, highlight=False, stderr=True)


def escape_unprintable(text: str) -> str:
    """Escape control characters, so that untrusted names cannot inject terminal escape sequences."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def print_status(text: str, style: str | None = None) -> None:
    stdout_console.print(escape_unprintable(text), style=style, soft_wrap=True)


def print_warning(text: str) -> None:
    stderr_console.print(escape_unprintable(text), style="yellow", soft_wrap=True)


def print_json(value: object) -> None:
    print(json.dumps(value), flush=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*(Column(escape_unprintable(heading), overflow="fold") for heading in headings), box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*map(escape_unprintable, row))
    stdout_console.print(table)


def create_progress_bar() -> Progress:
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=stderr_console,
        transient=True,
        disable=not stderr_console.is_terminal,
    )


def format_count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
