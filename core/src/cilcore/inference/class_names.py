"""Detects new class names that may be misspellings of a saved model's classes."""

import re
import unicodedata
from collections.abc import Collection, Sequence

from cilcore.errors import InputError
from cilcore.events import Emit, Note
from cilcore.names import make_casefold_key

# The shortest word in which each edit is taken for a typo. Shorter words have too many valid
# neighbours: cat and bat, boat and coat, mouse and house.
MIN_LENGTH_FOR_PLURAL = 3
MIN_LENGTH_FOR_SWAP_OR_REPEAT = 4
MIN_LENGTH_FOR_EDIT = 5
MIN_LENGTH_FOR_INITIAL_EDIT = 7

_KEY_RULES = [
    (r"[\u2010-\u2015\u2212]", "-"),
    (r"\u2019", "'"),
    (r"^-|-$|(?<=\w)-(?= )|-(?=\))|(?<=[ (])-(?=\.?\d)", "<minus>"),  # A-, Rh(-), -5
    (r"(?<![^\W\d])[.,](?=\d)", "<point>"),  # 1.5, but not No.5
    (r"(?<=\d) ?[/:] ?(?=\d)", "<ratio>"),  # 1/2
    (r"(?<=\d)[ -]+(?=\d)", "<gap>"),  # 1-5
    (r"[ .,:;!?/\\()\[\]-]|(?<=[^\W\d])'(?=[^\W\d])", ""),
]
"""Substitutions that mark the significant punctuation, and then remove the separators."""


def check_new_class_names(
    names: Sequence[str], model_classes: Collection[str], emit: Emit, *, are_confirmed: bool
) -> None:
    """Check that no new name in `names` is another spelling of a class.

    Args:
        names: The classes in the data.
        model_classes: The model's classes.
        emit: Receives a note for each likely misspelling that is confirmed.
        are_confirmed: Whether the user named the classes, which allows likely misspellings.

    Raises:
        InputError: A new name differs from another only in case, spacing or separators, or it is
            an unconfirmed likely misspelling of one of `model_classes`.
    """
    spellings = {_make_spelling_key(name): name for name in model_classes}
    words_by_class = {name: _split_words(name) for name in model_classes}
    suspects = []
    for name in (name for name in names if name not in words_by_class):
        existing = spellings.setdefault(_make_spelling_key(name), name)
        # The letters "A" and "a" may be two classes.
        if existing != name and max(len(name), len(existing)) > 1:
            raise InputError(
                f"the class {name!r} differs from {existing!r} only in case, spacing or "
                f"separators. If it means {existing!r}, use that spelling; if not, rename it"
            )
        words = _split_words(name)
        suspects += [
            f"{name!r} resembles the known class {other!r}"
            for other, other_words in words_by_class.items()
            if _has_typo(words, other_words) or _has_substitute_separator(name, other)
        ][:1]
    if suspects and not are_confirmed:
        raise InputError(
            f"likely misspelling: {'; '.join(suspects)}. Rename it to add to the known class. To "
            "learn a new class, list the classes to learn with --classes (in Python, classes=)"
        )
    for suspect in suspects:
        emit(Note(f"{suspect}, and is taken as a new class"))


def _make_spelling_key(name: str) -> str:
    """Remove case, spacing and separators from `name`, but not signs, symbols or decimal points."""
    key = make_casefold_key(name)
    for pattern, replacement in _KEY_RULES:
        key = re.sub(pattern, replacement, key)
    return key or name


def _has_substitute_separator(first: str, second: str) -> bool:
    """Return whether an underscore or space may replace a mark, as in A320_321 for A320/321."""
    has_separator = re.search(r"\d[_ ]\d", f"{first}\n{second}") is not None
    return has_separator and make_casefold_key(re.sub("[./:]", " ", first)) == make_casefold_key(
        re.sub("[./:]", " ", second)
    )


def _split_words(name: str) -> list[str]:
    """Split `name` at separators, case changes and digits, into unaccented lower-case tokens."""
    unaccented = re.sub(r"[\u0300-\u036f]", "", unicodedata.normalize("NFKD", name))
    marked = make_casefold_key(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unaccented))
    for pattern, replacement in _KEY_RULES:
        marked = re.sub(pattern, replacement or " ", marked)
    return re.findall(r"<\w+>|[^\W\d]+|\S", marked)


def _has_typo(first: Sequence[str], second: Sequence[str]) -> bool:
    """Return whether two tokenized names differ only in accents, in O for 0, or in one typo."""
    first_text, second_text = "".join(first), "".join(second)
    if abs(len(first_text) - len(second_text)) > 2 or not first_text:
        return False
    if first_text.replace("0", "o") == second_text.replace("0", "o"):
        return {first_text, second_text} != {"0", "o"}
    if len(first) != len(second):
        # "deepcracks" for "deep crack". A short word is an index, as in "crack B".
        has_only_long_words = min(map(len, [*first, *second])) > 2
        return has_only_long_words and _is_misspelled(first_text, second_text)
    differing = [(a, b) for a, b in zip(first, second, strict=True) if a != b]
    return len(differing) == 1 and _is_misspelled(*differing[0])


def _is_misspelled(first: str, second: str) -> bool:
    """Return whether two words differ by a plural ending, or by one edit in a long enough word."""
    shorter, longer = sorted((first, second), key=len)
    # One character is a whole morpheme in scripts without case, and a value in a Roman numeral.
    if not all(w.isalpha() and w.islower() and w.strip("ivx") for w in (shorter, longer)):
        return False
    if longer in (f"{shorter}s", f"{shorter}es", re.sub("y$", "ies", shorter)):
        return len(shorter) >= MIN_LENGTH_FOR_PLURAL
    start = _count_common_prefix(shorter, longer)
    suffix_length = _count_common_prefix(shorter[start:][::-1], longer[start:][::-1])
    removed, added = (word[start : len(word) - suffix_length] for word in (shorter, longer))
    is_swap = len(added) == 2 and removed == added[::-1]
    is_repeat = not removed and added == longer[start - 1 : start]
    if is_swap or is_repeat:
        return len(longer) >= MIN_LENGTH_FOR_SWAP_OR_REPEAT
    if len(added) > 1 or longer == f"a{shorter}":  # The prefix negates, as in "atypical".
        return False
    return len(longer) >= (MIN_LENGTH_FOR_EDIT if start else MIN_LENGTH_FOR_INITIAL_EDIT)


def _count_common_prefix(shorter: str, longer: str) -> int:
    return next((i for i, char in enumerate(shorter) if char != longer[i]), len(shorter))
