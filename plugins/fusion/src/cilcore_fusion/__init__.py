"""Registers the global filter network (GFNet), and its fusion with a ResNet, as backbones."""

from cilcore import Registration, hookimpl


@hookimpl
def cilcore_components() -> list[Registration]:
    return [
        Registration("backbone", "gfnet", "cilcore_fusion.backbones:GfNet", "GFNet-H-Ti"),
        Registration(
            "backbone",
            "fusion",
            "cilcore_fusion.backbones:Fusion",
            "ResNet-18, fused at each stage with a frozen GFNet-H-Ti",
        ),
    ]
