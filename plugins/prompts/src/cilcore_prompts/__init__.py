"""Registers the baselines that tune a frozen Vision Transformer with prompts or adapters."""

from cilcore import Registration, hookimpl


@hookimpl
def cilcore_components() -> list[Registration]:
    package = "cilcore_prompts"
    return [
        Registration("backbone", "l2p", f"{package}.l2p:L2p", "Frozen ViT with a prompt pool"),
        Registration(
            "backbone",
            "dualprompt",
            f"{package}.dualprompt:DualPrompt",
            "Frozen ViT with a shared prefix and one prefix per task",
        ),
        Registration(
            "backbone",
            "tuna",
            f"{package}.tuna:TunaBackbone",
            "Frozen ViT with one adapter per task and a merged adapter",
        ),
        Registration(
            "head",
            "tuna",
            f"{package}.tuna_head:TunaHead",
            "Cosine classifier that ensembles the minimum-entropy and merged adapters",
        ),
        Registration(
            "loss",
            "task-cross-entropy",
            f"{package}.task_loss:TaskCrossEntropy",
            "Cross-entropy masked to the classes of the task and its memory",
        ),
        Registration(
            "loss",
            "gaussian-replay",
            f"{package}.tuna_head:GaussianReplay",
            "Retrains the head on samples from class Gaussians after each task",
        ),
    ]
