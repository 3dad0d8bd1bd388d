"""Baselines that replay exemplars or class means."""

from cilcore import Registration, hookimpl


@hookimpl
def cilcore_components() -> list[Registration]:
    """Register the herding buffer and the replay losses."""
    package = "cilcore_replay"
    return [
        Registration(
            "buffer",
            "herding",
            f"{package}.herding:Herding",
            "Exemplars whose mean feature approximates the class mean",
        ),
        Registration(
            "loss",
            "icarl",
            f"{package}.icarl:Icarl",
            "Binary cross-entropy, with the previous model's outputs as old-class targets",
        ),
        Registration(
            "loss",
            "lucir",
            f"{package}.lucir:Lucir",
            "Cosine feature distillation, and a margin between old and new classes",
        ),
        Registration(
            "loss",
            "dgr",
            f"{package}.dgr:Dgr",
            "Reweights the head's gradients by class, with distillation",
        ),
        Registration(
            "loss",
            "mean-replay",
            f"{package}.mean_replay:MeanReplay",
            "Dot regression on new samples and old class means",
        ),
    ]
