"""Registers the road damage data sources: two public data sets and a synthetic one."""

from cilcore import Registration, hookimpl


@hookimpl
def cilcore_components() -> list[Registration]:
    return [
        Registration(
            "data",
            "rdd2022",
            "cilcore_pavement.presets:Rdd2022",
            "RDD2022 as published, or any of its country subsets",
        ),
        Registration(
            "data", "uav-pdd2023", "cilcore_pavement.presets:UavPdd2023", "UAV-PDD2023 as published"
        ),
        Registration(
            "data",
            "generated-pavement",
            "cilcore_pavement.generated:GeneratedPavement",
            "Synthetic pavement with six distress classes",
        ),
    ]
