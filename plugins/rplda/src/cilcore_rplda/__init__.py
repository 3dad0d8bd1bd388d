"""Registers the classifiers that use a high-dimensional random projection."""

from cilcore import Registration, hookimpl


@hookimpl
def cilcore_components() -> list[Registration]:
    package = "cilcore_rplda"
    return [
        Registration(
            "solver",
            "rplda",
            f"{package}.solver:RpLda",
            "LDA on a random projection, updated incrementally",
        ),
        Registration(
            "solver",
            "ranpac",
            f"{package}.ranpac:RanPac",
            "Ridge regression on a random projection, with λ selected per task",
        ),
    ]
