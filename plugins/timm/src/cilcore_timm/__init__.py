"""Registers timm's models as backbones."""

from cilcore import Registration, hookimpl


@hookimpl
def cilcore_components() -> list[Registration]:
    return [
        Registration("backbone", "vit", "cilcore_timm.backbones:Vit", "A Vision Transformer"),
        Registration("backbone", "timm", "cilcore_timm.backbones:Timm", "Any timm model"),
    ]
