"""Normalizes class names and column names, so that spelling variants compare equal."""

import re
import unicodedata


def make_alphanumeric_key(name: str) -> str:
    """Return a comparison key that ignores case, spaces and punctuation.

    "Crack_2" and "crack 2" both give "crack2".
    """
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name)).casefold()


def normalize_name(name: str) -> str:
    """Return `name` in Unicode NFC, stripped, with each run of whitespace replaced by one space."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def make_casefold_key(name: str) -> str:
    """Return a comparison key that ignores case, character width and the kind of whitespace.

    An underscore counts as a space: "Big_Cat" and "big cat" both give "big cat".
    """
    return normalize_name(unicodedata.normalize("NFKC", name).replace("_", " ")).casefold()
