"""Escaping of users' text in CSV files that a spreadsheet may open."""

FORMULA_PREFIXES = tuple("=+-@＝＋－＠")  # some locales also evaluate the full-width forms
ESCAPED_PREFIXES = tuple("'\t\r\n")


def escape_formula(value: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate. Removing one leading apostrophe undoes it."""
    if isinstance(value, str) and (value.startswith(ESCAPED_PREFIXES) or value.lstrip().startswith(FORMULA_PREFIXES)):
        return f"'{value}"
    return value
