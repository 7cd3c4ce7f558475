"""Decision records written by the release can be filtered, summarized and exported."""

import pytest


@pytest.mark.parametrize(
    "case", [("sqlite", "sqlite"), ("postgres", "postgres"), ("backup", "sqlite")], ids="-on-".join
)
def test_released_records_are_in_reports(get_released_service, case):
    deployment, expected, _ = get_released_service(*case)
    records = expected["listings"]["groups/customers/answers?reference=call-1"]["answers"]
    verification_ids = [record["id"] for record in records if record["call"] == "verify"]
    with deployment.create_http_client() as http:

        def get_report(path, **filters):
            params = {"reference": "call-1", **filters}
            return http.get(f"/v1/groups/customers/answers{path}", params=params).raise_for_status()

        page, summary = get_report("", verification=True).json(), get_report("/summary").json()
        csv_lines = get_report("/export").text.splitlines()
    assert [record["id"] for record in page["answers"]] == verification_ids
    assert (summary["total"]["answers"], summary["verifications"]["answers"]) == (len(records), len(verification_ids))
    assert [line.split(",")[0] for line in csv_lines[1:]] == [f'"{record["id"]}"' for record in records]
