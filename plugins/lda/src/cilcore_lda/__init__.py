"""Incremental linear discriminant analysis (LDA)."""

from cilcore import Registration, hookimpl


@hookimpl
def cilcore_components() -> list[Registration]:
    """Register the solver `lda`."""
    summary = "Class means with a shared covariance, and a correction for small classes"
    return [Registration("solver", "lda", "cilcore_lda.solver:Lda", summary)]
