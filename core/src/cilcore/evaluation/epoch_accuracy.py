"""Computes a model's test accuracy between training epochs."""

from collections import Counter
from collections.abc import Sequence

from cilcore.engine.model import Model
from cilcore.evaluation.metrics import MetricValue, compute_accuracies
from cilcore.events import Emit
from cilcore.structures import Example


def compute_epoch_accuracy(
    model: Model, examples: Sequence[Example], emit: Emit
) -> list[MetricValue]:
    """Return the head's accuracy on each task so far. Testing a copy leaves training unaffected."""
    # A classifier is fitted only after the task's last epoch.
    model_copy = model.copy_for_evaluation(share_classifier=False)
    features = model_copy.embed(examples, emit, "testing the epoch")
    predictions = model_copy.classify(features) if examples else []
    labels = (example.label for example in examples)
    return compute_accuracies(Counter(zip(labels, predictions, strict=True)), model.tasks)
