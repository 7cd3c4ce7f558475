import pytest

from earmark.cli.corpus import read_corpus, scan_speaker_directories
from earmark.cli.exit_codes import CommandError


def create_files(directory, *files):
    for file in files:
        (directory / file).parent.mkdir(parents=True, exist_ok=True)
        (directory / file).touch()


def get_file_names(speakers):
    return {speaker: [file.name for file in files] for speaker, files in speakers.items()}


def test_denylisted_files_are_skipped_and_other_suffixes_kept(tmp_path):
    create_files(
        tmp_path, "ana/1.wav", "ana/day 2/call", "ana/.DS_Store", "ana/._1.wav", "ana/Thumbs.db", "ana/notes.TXT"
    )
    create_files(tmp_path, "__MACOSX/ana/1.wav", ".git/HEAD", "loose.wav", "Jose\u0301 M.D.md/1.ul")
    assert get_file_names(scan_speaker_directories(tmp_path)) == {
        "ana": ["1.wav", "call"],
        "Jos\u00e9 M.D.md": ["1.ul"],
    }


def test_every_sibling_of_enrollment_directory_is_a_condition(tmp_path):
    create_files(tmp_path, "enrol/ana/1", "enrol-extra/ana/2", "mobile/ana/3", "mobile/unknown/4", "plots/det.png")
    corpus = read_corpus(tmp_path)
    assert get_file_names(corpus.enrollment) == {"ana": ["1"]}
    assert list(corpus.conditions) == ["mobile"]
    assert get_file_names(corpus.conditions["mobile"]) == {"ana": ["3"], "unknown": ["4"]}
    assert corpus.split_description is None


def test_flat_corpus_is_split_into_disjoint_sets(tmp_path):
    create_files(tmp_path, *(f"{speaker}/{number}" for speaker in "abcde" for number in "123"))
    corpus = read_corpus(tmp_path)
    assert get_file_names(corpus.enrollment) == {speaker: ["1", "2"] for speaker in "abcd"}
    assert get_file_names(corpus.conditions["calls"]) == {speaker: ["3"] for speaker in "abcd"} | {"e": ["1", "2", "3"]}
    assert "impostor" in corpus.split_description

    create_files(tmp_path, "unknown/1")
    assert list(read_corpus(tmp_path).enrollment) == list("abcde")


@pytest.mark.parametrize("files", [[], ["ana/1"], ["enrol/ana/1"], ["unknown/1", "unknown/2"]])
def test_corpus_without_trials_is_rejected(tmp_path, files):
    create_files(tmp_path, *files)
    with pytest.raises(CommandError, match="needs either"):
        read_corpus(tmp_path)
