"""Decoding of a manifest's text. A legacy code page cannot be detected from a few names, so none is guessed."""

import re

from charset_normalizer import from_bytes

DETECTED_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_16_le", "cp1252"]
# The non-ASCII letters of French, German, Spanish and Catalan, Portuguese, Italian, and the Nordic languages.
WESTERN_ALPHABETS = ("àâæçéèêëîïôœùûüÿ", "äöüßé", "áéíóúüñàèòïç", "áâãàçéêíóôõú", "àèéìòù", "åäöæøé")
_WORD = re.compile(r"[^\0-@\[-`{-\x7f\N{NO-BREAK SPACE}\u2013\u2014\u2018\u2019\u201c\u201d€°«»]+")


def decode_manifest(data: bytes, text_encoding: str | None) -> tuple[str, bool]:
    """Decode `data` in `text_encoding` or, by default, as Unicode or as Western European text in Windows-1252.

    Return the text, and whether Windows-1252 was assumed. Raise `UnicodeError` if the encoding does not fit or cannot
    be detected, and `LookupError` if `text_encoding` is unknown.
    """
    if text_encoding:
        return data.decode(text_encoding).removeprefix("\N{BYTE ORDER MARK}"), False
    match = from_bytes(data, cp_isolation=DETECTED_ENCODINGS, threshold=1).best()
    is_legacy = match is not None and match.encoding == "cp1252" and not data.isascii()
    if match is None or (is_legacy and not all(map(_is_western_word, _WORD.findall(str(match))))):
        raise UnicodeError("the text encoding is not UTF-8 or UTF-16")
    return str(match), is_legacy


def _is_western_word(word: str) -> bool:
    """Return whether `word` is plausible in one language. Text in another code page decodes to implausible words."""
    letters = [letter for letter in word.lower() if not letter.isascii()]
    is_mostly_ascii = len(word) == 1 or len(letters) <= 2 * len(word) / 3
    return is_mostly_ascii and any(set(letters) <= set(alphabet) for alphabet in WESTERN_ALPHABETS)
