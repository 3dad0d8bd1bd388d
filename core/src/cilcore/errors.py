"""Defines the exceptions that cilcore reports as one message, without a traceback."""

import difflib
from collections.abc import Iterable, Sequence


class CilcoreError(Exception):
    """Base class of the errors that have a known cause."""

    exit_status = 1
    """The exit status of the command line when this error ends a command."""


class InputError(CilcoreError):
    """A user-supplied recipe, data set, weights file or path is invalid."""

    exit_status = 2
    """The exit status of the command line for invalid input."""


class RecipeError(InputError):
    """A recipe is invalid. One exception lists all of its validation errors."""

    def __init__(self, problems: Iterable[str]) -> None:
        """Store `problems`, which are messages of the form `key: problem`."""
        self.problems = tuple(dict.fromkeys(problems))
        """The distinct messages, in their original order."""
        super().__init__(self.problems)

    def __str__(self) -> str:
        count = len(self.problems)
        heading = "the recipe has " + ("a problem:" if count == 1 else f"{count} problems:")
        return "\n  ".join([heading, *self.problems])


class TrainingError(CilcoreError):
    """Training cannot continue, for example because the loss is not finite."""


def format_suggestion(name: str, valid: Iterable[str]) -> str:
    """Format a hint for an unknown name, to append to an error message.

    Args:
        name: The unknown name.
        valid: The valid names. They are compared with `name` case-insensitively.

    Returns:
        "did you mean ...?" with the closest match, or else a list of up to 15 valid names.
    """
    choices = {choice.casefold(): choice for choice in sorted(valid)}
    if matches := difflib.get_close_matches(name.casefold(), choices, n=1):
        return f"did you mean {choices[matches[0]]!r}?"
    return (
        f"choose from: {format_truncated_list(list(choices.values()), 15)}"
        if choices
        else "none is available"
    )


def format_truncated_list(names: Sequence[str], limit: int = 3) -> str:
    """Join the first `limit` of `names` and count the rest, as in "a, b, c and 2 more"."""
    suffix = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + suffix
