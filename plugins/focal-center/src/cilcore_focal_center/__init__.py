"""Registers the losses of DILHyFS's base task, and the cosine head that they train."""

from cilcore import Registration, hookimpl


@hookimpl
def cilcore_components() -> list[Registration]:
    package = "cilcore_focal_center"
    return [
        Registration(
            "head", "cosine", f"{package}.head:CosineHead", "Cosine classifier with a learned scale"
        ),
        Registration(
            "loss",
            "focal",
            f"{package}.losses:Focal",
            "Cross-entropy that down-weights easy samples",
        ),
        Registration(
            "loss", "center", f"{package}.losses:Center", "Penalizes within-class feature variance"
        ),
    ]
