"""Discovery of recordings in a corpus that has one directory per speaker."""

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from earmark.cli.exit_codes import CommandError, ExitCode

type FilesBySpeaker = dict[str, list[Path]]
IMPOSTOR_DIRECTORY = "unknown"
IMPOSTOR_STRIDE = 5

# A denylist, because recordings have arbitrary suffixes and the service detects their format from the content.
IGNORED_NAMES = {"__macosx", "@eadir", "__pycache__", "icon\r", "license", "readme"}
IGNORED_SUFFIXES = (
    ".txt", ".md", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".yaml", ".yml", ".html", ".pdf", ".doc", ".docx",
    ".xls", ".xlsx", ".jpg", ".jpeg", ".png", ".gif", ".ini", ".db", ".log", ".bak", ".tmp", ".zip", ".gz", ".py",
    ".npy", ".m3u", ".cue", ".srt", ".vtt", ".lab", ".phn", ".wrd", ".textgrid", ".rttm", "~",
)  # fmt: skip


@dataclass(frozen=True)
class Corpus:
    enrollment: FilesBySpeaker
    conditions: dict[str, FilesBySpeaker]  # a speaker who is not in `enrollment` is an impostor
    split_description: str | None = None  # set if the corpus had no enrollment directory and was split


def find_recordings(paths: Iterable[Path]) -> list[Path]:
    """Return the files in `paths`, with each directory replaced by the recordings under it, at any depth."""
    return [file for path in paths for file in (find_recordings(_list_entries(path)) if path.is_dir() else [path])]


def scan_speaker_directories(*directories: Path) -> FilesBySpeaker:
    speakers: FilesBySpeaker = {}
    for directory in directories:
        for speaker_directory in _list_subdirectories(directory):
            # The service normalizes names to NFC, whereas macOS stores directory names decomposed.
            speaker = unicodedata.normalize("NFC", speaker_directory.name)
            speakers.setdefault(speaker, []).extend(find_recordings([speaker_directory]))
    return speakers


def read_corpus(directory: Path) -> Corpus:
    subdirectories = _list_subdirectories(directory)
    enrollment_directory = next((path for path in subdirectories if path.name in ("enrol", "enroll")), None)
    if enrollment_directory:
        corpus = Corpus(
            _exclude_impostors(scan_speaker_directories(enrollment_directory)),
            {path.name: scan_speaker_directories(path) for path in subdirectories if not path.name.startswith("enrol")},
        )
    else:
        corpus = _split_corpus(scan_speaker_directories(directory))
    conditions = {name: probe_files for name, probe_files in corpus.conditions.items() if any(probe_files.values())}
    if not (corpus.enrollment and conditions):
        raise CommandError(
            ExitCode.USAGE,
            f"{directory} needs either enrol/SPEAKER/FILE with CONDITION/SPEAKER/FILE, or SPEAKER/FILE with at least "
            "two files for some speaker.",
        )
    return Corpus(corpus.enrollment, conditions, corpus.split_description)


def _split_corpus(speakers: FilesBySpeaker) -> Corpus:
    target_speakers = _exclude_impostors(speakers)
    held_out = [] if IMPOSTOR_DIRECTORY in speakers else list(target_speakers)[IMPOSTOR_STRIDE - 1 :: IMPOSTOR_STRIDE]
    enrollment = {
        name: files[: (len(files) + 1) // 2] for name, files in target_speakers.items() if name not in held_out
    }
    probe_files = {name: files[len(enrollment.get(name, [])) :] for name, files in speakers.items()}
    description = (
        "There is no enrol/ directory, so the first half of each speaker's files, by name, is enrolled and the rest "
        "are probes. "
    )
    if held_out:
        description += f"Every {IMPOSTOR_STRIDE}th speaker is held out as an impostor. "
    description += "Files cut from one recording give optimistic error rates."
    return Corpus(enrollment, {"calls": probe_files}, description)


def _exclude_impostors(speakers: FilesBySpeaker) -> FilesBySpeaker:
    return {name: files for name, files in speakers.items() if name != IMPOSTOR_DIRECTORY and files}


def _list_subdirectories(directory: Path) -> list[Path]:
    return [entry for entry in _list_entries(directory) if entry.is_dir()]


def _list_entries(directory: Path) -> list[Path]:
    return sorted(entry for entry in directory.iterdir() if not _is_ignored(entry))


def _is_ignored(path: Path) -> bool:
    name = path.name.lower()
    return name.startswith(".") or name in IGNORED_NAMES or (name.endswith(IGNORED_SUFFIXES) and not path.is_dir())
