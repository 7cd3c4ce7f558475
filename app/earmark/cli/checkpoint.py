"""The `--journal` file, which lists uploaded files so that a rerun can skip them."""

import json
import threading
from collections.abc import Callable, Iterable
from pathlib import Path

from earmark.cli.manifest import ManifestEntry


class EnrollmentCheckpoint:
    """One JSON line per file. A line truncated by a crash matches no entry, so its file is uploaded again.

    `fetch_created_at` returns the group's creation time, or None if it does not exist. Lines carry that time, so they
    do not apply to another service's group of the same name, or to a recreated group.
    """

    def __init__(
        self, path: Path | None, group: str, fetch_created_at: Callable[[], str | None] = lambda: None
    ) -> None:
        self._fetch_created_at = fetch_created_at
        self._created_at = fetch_created_at() if path else None
        self._path = path
        self._group = group
        self._lock = threading.Lock()
        self._lines: set[str] = set()
        if path:
            path.touch(mode=0o600)  # it contains speaker names
        if path and self._created_at:
            self._lines.update(path.read_text(errors="replace").splitlines())

    def has_entry(self, speaker: str, entry: ManifestEntry) -> bool:
        line = self._serialize_entry(speaker, entry)
        return f"{line} {self._created_at}" in self._lines or line in self._lines  # 0.1.0 wrote no creation time

    def add_entries(self, speaker: str, entries: Iterable[ManifestEntry]) -> None:
        if self._path:
            with self._lock, self._path.open("a") as file:
                self._created_at = self._created_at or self._fetch_created_at()
                file.writelines(f"\n{self._serialize_entry(speaker, entry)} {self._created_at}" for entry in entries)

    def _serialize_entry(self, speaker: str, entry: ManifestEntry) -> str:
        return json.dumps([self._group, speaker, str(entry.file.absolute()), entry.options])
