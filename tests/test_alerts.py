"""The Prometheus alert rules, evaluated by promtool."""

import os
import re
import shutil
import subprocess

import pytest

from tests.harness.paths import REPOSITORY_ROOT

RULES_PATH, RULE_TESTS_PATH = REPOSITORY_ROOT / "deploy/alerts.yml", REPOSITORY_ROOT / "deploy/alerts.test.yml"


def test_rules_pass_their_unit_tests():
    if not shutil.which("promtool"):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("promtool is absent")
    process = subprocess.run(["promtool", "test", "rules", RULE_TESTS_PATH], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr


def test_every_rule_has_a_unit_test():
    alert_names = set(re.findall(r"- alert: (\w+)", RULES_PATH.read_text()))
    assert alert_names == set(re.findall(r"alertname\W+(Earmark\w+)", RULE_TESTS_PATH.read_text()))
