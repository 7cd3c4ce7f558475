"""Reads the public interfaces in the form in which `snapshots/` stores them."""

import json
import os
import re
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.compatibility.comparison import strip_prose

SNAPSHOT_DIRECTORY = Path(__file__).parent / "snapshots"


def load_snapshot(name: str) -> Any:
    return json.loads((SNAPSHOT_DIRECTORY / f"{name}.json").read_text())


def read_command_interfaces() -> dict[str, Any]:
    """Return the snapshots `cli`, `settings` and `weights`."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("EARMARK_", "XDG_"))}
    command = [sys.executable, "-P", Path(__file__).with_name("inspect_command.py")]
    with tempfile.TemporaryDirectory() as home:
        interfaces = json.loads(subprocess.check_output(command, env=environment | {"HOME": home}))
    help_texts = interfaces.pop("help")
    return interfaces | {"cli": {name: parse_help(text) for name, text in help_texts.items()}}


def parse_help(text: str) -> dict[str, Any]:
    """Keep a command's subcommands, arguments, flags, value types and bracketed attributes such as defaults."""
    sections = dict(re.findall(r"^(\w+):\n((?:  .*\n)+)", text, re.MULTILINE))
    entries = {title: re.findall(r"^  (\S.*(?:\n   .*)*)", body, re.MULTILINE) for title, body in sections.items()}

    def parse_entry(entry: str) -> tuple[str, str]:
        signature, *description = re.split(r"\s{2,}", entry)
        attributes = re.search(r"\[((?:env var|default|required|[-\d.e<=]*x[<>]).*)\]$", " ".join(description))
        return signature, re.sub(r"\s", "", attributes[1]) if attributes else ""

    return {
        "commands": {entry.split()[0]: True for entry in entries.get("Commands", ())},
        "arguments": [" ".join(parse_entry(entry)).strip() for entry in entries.get("Arguments", ())],
        "options": dict(map(parse_entry, entries["Options"])),
    }


def read_methods(client: httpx.Client) -> dict[str, Any]:
    methods = client.get("/v1/methods").raise_for_status().json()
    for classifier in methods["classifiers"].values():
        classifier["parameters"] = strip_prose(classifier["parameters"], is_name_map=True)
    methods["features"] = {name: strip_prose(value, is_name_map=True) for name, value in methods["features"].items()}
    return methods


def read_metrics(client: httpx.Client, openapi: dict[str, Any]) -> dict[str, Any]:
    """Return metric types, label names, `stage` values, and the `route` label of each operation in `openapi`.

    The service must have served an identification, because a labelled metric has no samples before that.
    """

    def scrape_metrics() -> dict[str, Any]:
        families = text_string_to_metric_families(client.get("/metrics").raise_for_status().text)
        return {family.name: family for family in families if family.name.startswith("earmark_")}

    def count_requests() -> dict[tuple[str, str], float]:
        text = client.get("/metrics").raise_for_status().text
        lines = "\n".join(line for line in text.splitlines() if line.startswith("earmark_requests_total"))
        samples = [sample for family in text_string_to_metric_families(lines) for sample in family.samples]
        return {(sample.labels["route"], sample.labels["status"]): sample.value for sample in samples}

    operations = [(method.upper(), path) for path, methods in openapi["paths"].items() for method in methods]
    routes, previous_counts = {}, count_requests()
    for method, path in [*operations, ("GET", "/no-such-path")]:
        client.request(method, re.sub(r"\{\w+\}", str(uuid.uuid4()), path))
        counts = count_requests()
        labels = {route for (route, status), count in counts.items() if count != previous_counts.get((route, status))}
        routes[f"{method} {path}"] = " ".join(sorted(labels - {"metrics"} or labels))
        previous_counts = counts
    families = scrape_metrics()
    return {
        "families": {
            name: {"type": family.type, "labels": sorted({key for sample in family.samples for key in sample.labels})}
            for name, family in families.items()
        },
        "routes": routes,
        "stages": {sample.labels["stage"]: True for sample in families["earmark_stage_seconds"].samples},
    }
