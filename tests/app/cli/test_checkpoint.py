from earmark.cli.checkpoint import EnrollmentCheckpoint
from earmark.cli.manifest import ManifestEntry


def test_entries_apply_only_to_the_group_that_received_them(tmp_path):
    def open_checkpoint(created_at):
        return EnrollmentCheckpoint(tmp_path / "journal", "customers", lambda: created_at)

    entry = ManifestEntry(tmp_path / "1.wav")
    open_checkpoint("2030-01-31").add_entries("ana", [entry])
    is_skipped = [open_checkpoint(time).has_entry("ana", entry) for time in ("2030-01-31", "2030-02-01", None)]
    assert is_skipped == [True, False, False]
