"""Registers the synthetic aperture radar (SAR) data sources, views and backbone."""

from cilcore import Registration, hookimpl


@hookimpl
def cilcore_components() -> list[Registration]:
    package = "cilcore_sar"
    return [
        Registration(
            "data",
            "mstar",
            f"{package}.mstar:Mstar",
            "MSTAR, as class directories or Phoenix files",
        ),
        Registration(
            "data", "opensarship", f"{package}.ships:OpenSarShip", "OpenSARShip ship chips"
        ),
        Registration("data", "sar-acd", f"{package}.aircraft:SarAcd", "SAR-ACD aircraft chips"),
        Registration(
            "data",
            "sar-aircraft",
            f"{package}.aircraft:SarAircraft",
            "SAR-AIRcraft-1.0 bounding boxes",
        ),
        Registration(
            "data",
            "generated-sar",
            f"{package}.generated:GeneratedSar",
            "Simulated chips of ten vehicles",
        ),
        Registration(
            "view", "chip", f"{package}.views:Chip", "SAR chip amplitude, resized without padding"
        ),
        Registration(
            "view",
            "target-chip",
            f"{package}.target_chip:TargetChip",
            "SAR chip with clutter augmentation, and rescaled targets as virtual classes",
        ),
        Registration(
            "backbone",
            "chipnet",
            f"{package}.chipnet:ChipNet",
            "An ensemble of small CNNs, trained from scratch",
        ),
        Registration(
            "view",
            "leaky-padded-chip",
            f"{package}.views:LeakyPaddedChip",
            "Zero-pads chips, to demonstrate label leakage",
        ),
    ]
