"""The report of `earmark enroll`."""

import csv

import pytest

from earmark.cli.checkpoint import EnrollmentCheckpoint
from earmark.cli.enrollment import EnrollmentUploader, build_manifest, run_enrollment
from earmark_client import Client, ServiceError


def test_interrupted_run_replaces_the_previous_report(http, voices, tmp_path):
    (report_path := tmp_path / "report.csv").write_text("status\nenrolled\n")
    manifest = build_manifest({"ana": voices["alto"][:1]})
    with Client(str(http.base_url), "invalid-key") as client:
        uploader = EnrollmentUploader(client, "default", {}, EnrollmentCheckpoint(None, "default"))
        with pytest.raises(ServiceError):
            run_enrollment(uploader, manifest, jobs=1, wait=False, as_json=True, report_path=report_path)
    rows = csv.DictReader(report_path.read_text("utf-8-sig").splitlines())
    assert [(row["speaker"], row["status"]) for row in rows] == [("ana", "interrupted")]
