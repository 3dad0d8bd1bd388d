"""Selects the results that exclude the test samples that leak from training."""

from collections.abc import Mapping
from typing import Any

from cilcore import Run


def get_leak_free_results(run: Run) -> Mapping[str, Any]:
    """Return `run.results`, with each entry replaced by its `without_leaks` version, if any."""
    return {**run.results, **(run.results["without_leaks"] or {})}
