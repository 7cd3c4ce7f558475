"""Normalization of text for searches that ignore case and accents."""

import unicodedata

# Characters that Unicode does not decompose.
_REPLACEMENTS = str.maketrans(
    {"ø": "o", "ł": "l", "đ": "d", "ð": "d", "ħ": "h", "\u0131": "i", "æ": "ae", "œ": "oe", "þ": "th", "\u2019": "'"}
)


def fold_text(text: str) -> str:
    """Return `text` in lowercase and without diacritics. A change needs a migration of `Speaker.search_name`."""
    decomposed = unicodedata.normalize("NFKD", text).casefold()
    return "".join(char for char in decomposed if not unicodedata.combining(char)).translate(_REPLACEMENTS)
