"""Implements TUNA's head, and its retraining on features sampled from class Gaussians."""

from typing import ClassVar

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilcore import Example, Features, Head, Loss, Model, Outputs, Task, option
from cilcore.numerics import ClassMoments, cosines, grown
from cilcore_prompts.task_loss import TaskCrossEntropy


def ensemble_adapter_logits(logits: Tensor) -> Tensor:
    """Add the probabilities of the minimum-entropy task adapter and of the merged adapter.

    Args:
        logits: [B, T + 1, C], under each of the T task adapters and then the merged adapter.

    Returns:
        The logarithm of the sum, [B, C].
    """
    probabilities = logits.softmax(dim=2)
    entropies = -(probabilities * logits.log_softmax(dim=2)).sum(dim=2)[:, :-1]
    selected = entropies.argmin(dim=1)[:, None, None].expand(-1, 1, probabilities.shape[2])
    ensemble = probabilities.gather(1, selected)[:, 0] + probabilities[:, -1]
    return ensemble.clamp(min=1e-30).log()


def factor_covariances(covariances: Tensor) -> Tensor:
    """Return A [C, d, d] with A Aᵀ = Σ + 1e-4 · I, for covariances Σ [C, d, d]."""
    # In float32, LAPACK returns NaN for the near-zero covariance of duplicate images.
    eigenvalues, eigenvectors = torch.linalg.eigh(covariances.cpu().double())
    factors: Tensor = eigenvectors * (eigenvalues.clamp(min=0) + 1e-4).sqrt()[:, None]
    return factors.to(covariances)


def sample_gaussians(means: Tensor, factors: Tensor, samples_per_class: int) -> Tensor:
    """Draw features from N(μ, A Aᵀ) for each class, given μ [C, d] and A [C, d, d].

    Returns:
        [C · samples_per_class, d], ordered by class.
    """
    noise = torch.randn(len(means), samples_per_class, means.shape[1]).to(means.device)
    return (means[:, None] + noise @ factors.mT).flatten(end_dim=1)


class TunaHead(Head):
    """A cosine classifier that ensembles its predictions when given several adapters' features."""

    @attrs.frozen(kw_only=True)
    class Options(Head.Options):
        scale: float = option(20.0, "The logit scale.", minimum=1e-3)

    provides = frozenset({"scores-by-adapter"})
    needs: ClassVar = {"features-by-adapter": "backbone"}
    options: Options

    def __init__(self, options: Options, width: int, aligned: bool) -> None:
        super().__init__(options, width, aligned)
        self.weight = nn.Parameter(torch.empty(0, width))

    def grow(self, classes: int) -> None:
        self.weight = grown(self.weight, 0.02 * torch.randn(classes, self.weight.shape[1]))

    def forward(self, features: Features) -> Outputs:
        adapter_features = features.pooled.unflatten(1, (-1, self.weight.shape[1]))
        logits = self.options.scale * cosines(adapter_features, self.weight)
        if adapter_features.shape[1] == 1:
            return Outputs(features, logits[:, 0], features.pooled)
        return Outputs(features, ensemble_adapter_logits(logits), adapter_features[:, -1])


class GaussianReplay(TaskCrossEntropy):
    """Trains with masked cross-entropy, and then retrains only the head on all classes.

    Retraining samples features from one Gaussian per class, fitted under its task's adapter.
    """

    @attrs.frozen(kw_only=True)
    class Options(Loss.Options):
        steps: int = option(30, "The number of retraining steps per class.", minimum=0)
        draws: int = option(240, "The number of sampled features per step.", minimum=1)
        learning_rate: float = option(0.005, "The initial learning rate of retraining.", minimum=0)

    needs: ClassVar = {"scores-by-adapter": "head"}
    options: Options

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.moments = ClassMoments(0, torch.float32, with_covariances=True)

    def remember(self, task: Task[Example], model: Model) -> None:
        """Fit a Gaussian to each class of `task`. After the base task, also retrain the head."""
        feature_dim, task_count = model.get_parameter("head.weight").shape[1], len(model.tasks)
        if not len(self.moments.counts):
            self.moments = ClassMoments(feature_dim, torch.float32, True).to(model.device)
        current_columns = slice((task_count - 1) * feature_dim, task_count * feature_dim)
        features = model.embed(task.items)[:, current_columns]
        self.moments.grow(len(model.classes))
        self.moments.add(features, model.labels(task.items))
        if task_count > 1:
            self._retrain_head(model)

    def _retrain_head(self, model: Model) -> None:
        assert model.head
        means, options = self.moments.means, self.options
        factors = factor_covariances(self.moments.covariances())
        class_count = len(means)
        samples_per_class = -(-options.draws // class_count)  # Ceiling division.
        step_count = options.steps * class_count
        class_indices = torch.arange(class_count, device=means.device)
        labels = model.forms * class_indices.repeat_interleave(samples_per_class)
        optimizer = torch.optim.SGD(
            model.head.parameters(), options.learning_rate, 0.9, weight_decay=5e-4
        )
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count)
        for _ in range(step_count):
            sampled = sample_gaussians(means, factors, samples_per_class)
            torch.autograd.backward(F.cross_entropy(model.head(Features(sampled)).logits, labels))
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
