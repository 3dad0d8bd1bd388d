"""Registers the prototype classifiers: nearest class mean, FeCAM and SoftTriple."""

from cilcore import Registration, hookimpl


@hookimpl
def cilcore_components() -> list[Registration]:
    package = "cilcore_prototypes"
    return [
        Registration(
            "solver",
            "nearest-mean",
            f"{package}.nearest_mean:NearestMean",
            "Nearest class mean, by cosine similarity",
        ),
        Registration(
            "solver",
            "fecam",
            f"{package}.fecam:Fecam",
            "Mahalanobis distance with a correlation matrix per class",
        ),
        Registration(
            "head",
            "soft-triple",
            f"{package}.soft_triple:SoftTripleHead",
            "Cosine classifier with several centers per class",
        ),
        Registration(
            "loss",
            "soft-triple",
            f"{package}.soft_triple:SoftTriple",
            "Margin cross-entropy, with a regularizer that merges redundant centers",
        ),
    ]
