"""The manual's commands and links."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness.deployment import DEFAULT_POLICY_SETTINGS, Deployment
from tests.harness.paths import DOCS_DIRECTORY, REPOSITORY_ROOT

PAGES = [*REPOSITORY_ROOT.glob("*.md"), *DOCS_DIRECTORY.rglob("*.md")]


def run_page_commands(page_name, data_directory, working_directory):
    """Run the page's `sh` blocks in order against a new service with the default settings, and return their output."""
    blocks = re.findall(r"```sh\n(.*?)```", (DOCS_DIRECTORY / page_name).read_text(), re.DOTALL)
    with Deployment(data_directory, None, DEFAULT_POLICY_SETTINGS) as service:
        settings = {"EARMARK_URL": service.url, "EARMARK_API_KEY": service.key, "no_proxy": "127.0.0.1"}
        settings["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        command = ["bash", "-euo", "pipefail", "-c", "".join(blocks)]
        process = subprocess.run(
            command, cwd=working_directory, env=os.environ | settings, capture_output=True, text=True
        )
    assert process.returncode == 0, process.stdout[-2000:] + process.stderr
    return process.stdout


def test_the_guides_commands_work_in_order(tmp_path):
    output = run_page_commands("api.md", tmp_path, REPOSITORY_ROOT)
    assert output.count('"speaker":"ana","revision"') >= 2  # identified and verified


def test_the_walk_through_reaches_a_verified_call_and_a_fraud_case(tmp_path_factory):
    """Its `bash` blocks install and start the service, as `test_install.py` does. The rest needs no checkout."""
    output = run_page_commands("walk-through.md", tmp_path_factory.mktemp("data"), tmp_path_factory.mktemp("trial"))
    expected_texts = ["Ready to identify.", "match: synthetic-alto", '"decision":"match"', "Exit code 4", "Exit code 4"]
    expected_texts += ["open: 2 accounts, 2 calls", "confirmed: 2 accounts", "on fraudsters", "Exit code 4"]
    assert re.search(".*".join(map(re.escape, expected_texts)), output, re.DOTALL), output


def get_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {"", *(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_and_no_figure_is_missing(page):
    text = page.read_text("utf-8")
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        assert (target := page.parent / (file or page.name)).exists()
        assert not anchor or anchor in get_anchors(target)
    assert not re.findall(r"<!-- ([a-z0-9-]+) -->\n<!-- /", text)
