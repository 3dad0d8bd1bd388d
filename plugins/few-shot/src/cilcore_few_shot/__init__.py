"""Few-shot baselines that train on the base task, and then only compute class means."""

from cilcore import Registration, hookimpl


@hookimpl
def cilcore_components() -> list[Registration]:
    """Register the components of CEC, FACT and SAVC."""
    package = "cilcore_few_shot"
    return [
        Registration(
            "head",
            "cec",
            f"{package}.cec:CecHead",
            "Class means, adapted to each query by attention",
        ),
        Registration(
            "loss",
            "cec",
            f"{package}.cec:PseudoIncremental",
            "Episodes in which rotated images act as pseudo-new classes",
        ),
        Registration(
            "head",
            "fact",
            f"{package}.fact:FactHead",
            "Class means, with virtual prototypes that reserve embedding space",
        ),
        Registration(
            "loss",
            "fact",
            f"{package}.fact:Fact",
            "Forward-compatible loss: assigns samples and their mixups to virtual prototypes",
        ),
        Registration(
            "backbone",
            "savc",
            f"{package}.savc:SavcBackbone",
            "A timm model's features of an image and of its 180° rotation",
        ),
        Registration(
            "head",
            "savc",
            f"{package}.savc:SavcHead",
            "Class means at 0° and 180° rotation, with a contrastive projector",
        ),
        Registration(
            "loss",
            "savc",
            f"{package}.savc_loss:Savc",
            "Cross-entropy and supervised contrastive loss over virtual classes",
        ),
    ]
