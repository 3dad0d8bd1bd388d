"""Registers the memory-prioritized regression (MPR) loss."""

from cilcore import Registration, hookimpl


@hookimpl
def cilcore_components() -> list[Registration]:
    summary = "Memory-prioritized regression: a higher cosine target for exemplars"
    return [Registration("loss", "mpr", "cilcore_mpr.loss:Mpr", summary)]
