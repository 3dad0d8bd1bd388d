"""Computes test predictions, a t-SNE embedding and Grad-CAM maps from a run's final model."""

from collections.abc import Iterable, Sequence
from os import PathLike

import attrs
import torch
import torch.nn.functional as F
from sklearn.manifold import TSNE
from torch import Tensor

import cilcore
from cilcore import Example, Features, InputError, Model, Run
from cilcore.grouping import in_turn
from cilcore.numerics import class_sums
from cilcore.pictures import stack
from cilcore.randomness import seeded, shuffled
from cilcore_report.gradcam import compute_grad_cam

MAX_SAMPLES, MAX_POINTS, MAX_IMAGES = 3000, 600, 12


@attrs.frozen
class SamplePrediction:
    """A test sample with the model's predicted label and confidence."""

    example: Example
    prediction: str
    confidence: float


@attrs.frozen
class ModelAnalysis:
    """The inputs of the figures that require the data and the model."""

    classes: Sequence[str]
    sample_count: int
    is_calibrated: bool
    points: Tensor
    """[N, 2] t-SNE coordinates of at most `MAX_POINTS` test samples."""
    point_labels: Tensor
    prototypes: Tensor
    """[C, 2], or [0, 2] if the model has none."""
    misclassified: Sequence[SamplePrediction]
    heatmaps: Sequence[tuple[SamplePrediction, Tensor]]
    """Samples of different classes, each with its [S, S] Grad-CAM."""


def analyze_run(
    run: Run, data: str | PathLike[str] | None, device: str, plugins: Iterable[object]
) -> ModelAnalysis:
    """Reload the run's test samples, and analyze at most `MAX_SAMPLES` of them with its model.

    Args:
        run: A finished run.
        data: The new path of the run's data, if it has moved.
        device: The device on which to load the model.
        plugins: Additional plugin objects.

    Raises:
        InputError: The data or the model is missing or has changed, or there are no test samples.
    """
    learner = cilcore.load(run.folder / "model", device=device, plugins=plugins).learner
    model, classes = learner.model, learner.model.classes
    if [list(task) for task in model.tasks] != run.results["tasks"]:
        raise InputError(f"the model in {run.folder} has been updated since the run")
    by_class: dict[str, list[Example]] = {name: [] for name in classes}
    with seeded(0, "report"):
        for example in shuffled(run.test_examples(data, plugins)):
            by_class[example.label].append(example)
    if not (examples := in_turn(by_class.values(), MAX_SAMPLES)):
        raise InputError(f"the run in {run.folder} has no test samples")
    pooled = model.embed(examples)
    confidences, class_indices = model.probabilities(pooled).max(dim=1)
    rows = zip(examples, class_indices.tolist(), confidences.tolist(), strict=True)
    predictions = [
        SamplePrediction(example, classes[index], confidence) for example, index, confidence in rows
    ]
    errors = [item for item in predictions if item.prediction != item.example.label]
    displayed = predictions[: min(max(len(classes), 8), MAX_IMAGES)]
    grad_cams = [
        compute_grad_cam(model, stack([item.example.image], model.device)) for item in displayed
    ]
    points, prototypes = _compute_tsne(
        *_get_embeddings_and_prototypes(model, pooled[:MAX_POINTS], learner.memory)
    )
    return ModelAnalysis(
        classes=classes,
        sample_count=len(examples),
        is_calibrated=model.confidence.is_calibrated,
        points=points,
        point_labels=model.labels(examples[:MAX_POINTS]),
        prototypes=prototypes,
        misclassified=sorted(errors, key=lambda item: -item.confidence)[:MAX_IMAGES],
        heatmaps=[
            (item, maps[0].cpu())
            for item, maps in zip(displayed, grad_cams, strict=True)
            if maps is not None
        ],
    )


@torch.no_grad()
def _get_embeddings_and_prototypes(
    model: Model, pooled: Tensor, memory: Sequence[Example]
) -> tuple[Tensor, Tensor]:
    """Return the [N, d] vectors that the model scores, and [C, d] prototypes.

    The prototypes are the head's, or else the class sums of stored training features, which point
    in the direction of the means. They are [0, d] if a class has neither.
    """
    if model.head and not model.classifier:
        outputs = model.head(Features(pooled))
        if outputs.prototypes is not None:
            return outputs.embedding.cpu(), outputs.prototypes[:: model.forms].cpu()
    features, labels = model.confidence.features, model.confidence.labels
    if not len(labels):
        features, labels = model.embed(memory).cpu(), model.labels(memory)
    if len(labels.unique()) < len(model.classes):
        return pooled.cpu(), pooled.cpu()[:0]
    return pooled.cpu(), class_sums(features, labels, len(model.classes))


def _compute_tsne(samples: Tensor, prototypes: Tensor) -> tuple[Tensor, Tensor]:
    """Embed [N, d] samples and [C, d] prototypes jointly with t-SNE, as [N, 2] and [C, 2]."""
    rows = F.normalize(torch.cat([samples, prototypes]), dim=1)
    coordinates = torch.zeros(len(rows), 2)
    if len(rows) > 3 and rows.shape[1] > 1 and rows.std(dim=0).any():
        tsne = TSNE(perplexity=min(30, (len(rows) - 1) / 3), max_iter=500, random_state=0)
        coordinates = torch.from_numpy(tsne.fit_transform(rows.numpy()))
    return coordinates[: len(samples)], coordinates[len(samples) :]
