import pytest

from earmark.cli.exit_codes import CommandError
from earmark.cli.manifest import read_manifest


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("speaker,file,expires_at\nZoë,a/1 b.wav,2030-01-31\n", "utf-8"),
        ("Speaker;File;Expires at;\r\nZoë;a\\1 b.wav;2030-01-31;\r\n;;;\r\n", "cp1252"),
        ("file\tspeaker\texpires-at\ra/1 b.wav\tZoë\t2030-01-31", "utf-16"),
        ('Our callers\n\nspeaker, file, note, expires_at\n"Zoe\u0308 ", a/1 b.wav, "x,\ny", 2030-01-31\n', "utf-8-sig"),
    ],
)
def test_spreadsheet_dialects_and_encodings_are_parsed(text, encoding, tmp_path):
    (tmp_path / "m.csv").write_bytes(text.encode(encoding))
    manifest = read_manifest(tmp_path / "m.csv")
    [entry] = manifest.speakers.pop("Zoë")
    assert (entry.file, entry.options) == (tmp_path / "a/1 b.wav", {"expires_at": "2030-01-31"})
    assert manifest.speakers == manifest.invalid_rows == {}


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"ana,1.wav", "header"), (b"speaker,file\n", "no rows"), (b"speaker,file,file\na,b,c", "more than one")],
)
def test_invalid_manifest_is_rejected_with_cause(data, message, tmp_path):
    (tmp_path / "m.csv").write_bytes(data)
    with pytest.raises(CommandError, match=message):
        read_manifest(tmp_path / "m.csv")


@pytest.mark.parametrize(
    ("speaker", "encoding"),
    [
        ("Анна Иванова", "cp1251"),
        ("李明", "gbk"),
        ("山田", "shift_jis"),
        ("Νίκος", "cp1253"),
        ("Jiří Dvořák", "cp1250"),
        ("Łukasz", "cp1250"),
        ("Ayşe", "cp1254"),
    ],
)
def test_legacy_code_page_must_be_named(speaker, encoding, tmp_path):
    (path := tmp_path / "m.csv").write_bytes(f"speaker,file\r\n{speaker},1.wav\r\n".encode(encoding))
    with pytest.raises(CommandError, match="--manifest-encoding"):
        read_manifest(path)
    assert list(read_manifest(path, encoding).speakers) == [speaker]


@pytest.mark.parametrize(("encoding", "speaker"), [("cp1251", "Анна Иванова"), ("gbk", "李明")])
def test_hard_case_manifest_is_never_garbled(encoding, speaker, shared):
    path = shared / f"hard-cases/manifest-{encoding}.csv"
    with pytest.raises(CommandError, match="--manifest-encoding"):
        read_manifest(path)
    assert speaker in read_manifest(path, encoding).speakers


@pytest.mark.parametrize("encoding", ["utf-8", "klingon"])
def test_wrong_manifest_encoding_is_rejected(encoding, tmp_path):
    (path := tmp_path / "m.csv").write_bytes("speaker,file\nZoë,1.wav".encode("cp1252"))
    with pytest.raises(CommandError, match=encoding):
        read_manifest(path, encoding)


@pytest.mark.parametrize(
    ("date", "expected"), [("2030/01/31", "2030-01-31"), ("2030.1.5", "2030-01-05"), ("01/02/2030", "01/02/2030")]
)
def test_only_year_first_dates_are_normalized(date, expected, tmp_path):
    (path := tmp_path / "m.csv").write_text(f"speaker,file,expires_at\nana,1.wav,{date}")
    assert read_manifest(path).speakers["ana"][0].options == {"expires_at": expected}


def test_columns_are_mapped_from_other_headings(tmp_path):
    (tmp_path / "m.csv").write_text("Export\nSpeaker;Customer No;Audio Path\nagent-7;0042;1.wav\n")
    manifest = read_manifest(tmp_path / "m.csv", None, ["speaker=customer no", "file=Audio Path"])
    assert [(name, entry.file.name) for name, (entry,) in manifest.speakers.items()] == [("0042", "1.wav")]


@pytest.mark.parametrize(
    ("column_options", "message"),
    [(["customer=id"], "COLUMN=HEADING"), (["consent=form"], "form"), (["speaker=id", "file=id"], "different")],
)
def test_invalid_column_mapping_is_rejected_with_cause(column_options, message, tmp_path):
    (tmp_path / "m.csv").write_text("speaker,file,id\nana,1.wav,7\n")
    with pytest.raises(CommandError, match=message):
        read_manifest(tmp_path / "m.csv", None, column_options)
