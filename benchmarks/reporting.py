"""Markdown tables of results, and their insertion into the manual."""

import re
from collections.abc import Iterable, Sequence

from tests.harness.paths import DOCS_DIRECTORY, REPOSITORY_ROOT


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Format a Markdown table, with floats rounded to one decimal place."""
    lines = [header, ["---"] * len(header), *rows]
    cells = ([f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def publish_results(block_name: str, markdown: str) -> None:
    """Print `markdown`, and write it between `<!-- block_name -->` and `<!-- /block_name -->` in every page."""
    print(f"{block_name}\n{markdown}\n", flush=True)
    marker = re.escape(block_name)
    block_pattern = re.compile(rf"(?<=<!-- {marker} -->\n).*?(?=<!-- /{marker} -->)", re.DOTALL)
    pages = [
        page
        for page in [REPOSITORY_ROOT / "README.md", *DOCS_DIRECTORY.rglob("*.md")]
        if block_pattern.search(page.read_text("utf-8"))
    ]
    if not pages:
        raise LookupError(f"no page has markers for block_name={block_name!r}")
    for page in pages:
        page.write_text(block_pattern.sub(lambda _: f"{markdown}\n", page.read_text("utf-8")), "utf-8")
