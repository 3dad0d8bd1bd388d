"""Implements the loss of SAVC (Song et al., CVPR 2023)."""

import copy
from typing import ClassVar

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from cilcore import Batch, Example, ForwardConfig, Loss, Model, Outputs, Task, option, sent
from cilcore.pictures import flip_at_random
from cilcore_few_shot.savc import SavcHead, rotate_180

LARGE_AREA, SMALL_AREA, JITTER = (0.9, 1.0), (0.2, 0.7), 0.4


def compute_contrastive_loss(similarities: Tensor, is_positive: Tensor) -> Tensor:
    """Return the mean, over each row's positives p, of log(1 + Σₙ exp(sₙ - sₚ)), n negative.

    Args:
        similarities: [B, K] query-key similarities, divided by the temperature.
        is_positive: [B, K] mask of the keys that have the query's label.
    """
    negatives = similarities.masked_fill(is_positive, -1e9).logsumexp(dim=1, keepdim=True)
    losses = F.softplus(negatives - similarities) * is_positive
    return (losses.sum(dim=1) / is_positive.sum(dim=1)).mean()


def sample_crops(images: Tensor, area: tuple[float, float], side_length: int) -> Tensor:
    """Augment images by a random resized crop, color jitter and a random horizontal flip.

    Args:
        images: [B, 3, S, S] in [0, 1].
        area: The minimum and maximum fraction of the image area in a crop.
        side_length: The output size in pixels.

    Returns:
        [B, 3, side_length, side_length] in [0, 1].
    """
    batch_size = len(images)
    scales = torch.empty(batch_size, 1, 1).uniform_(*area).sqrt()
    shifts = (1 - scales) * (2 * torch.rand(batch_size, 2, 1) - 1)
    transforms = sent(torch.cat([scales * torch.eye(2), shifts], dim=2), images.device)
    grid = F.affine_grid(transforms, [batch_size, 3, side_length, side_length], align_corners=False)
    crops = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
    jitter = JITTER * (2 * torch.rand(2, batch_size, 1, 1, 1) - 1)
    factors = 1 + jitter * (torch.rand(batch_size, 1, 1, 1) < 0.8)
    brightness, contrast_factor = sent(factors, images.device)
    jittered = brightness * torch.lerp(
        crops.mean(dim=(1, 2, 3), keepdim=True), crops, contrast_factor
    )
    return flip_at_random(jittered.clamp(0, 1), "horizontal")


class Savc(Loss):
    """Cross-entropy over both rotations, plus a supervised contrastive loss on crops.

    Large and small crops are the queries. A momentum encoder (`slow`) computes the keys, which
    come from the current batch and from a queue.
    """

    @attrs.frozen(kw_only=True)
    class Options(Loss.Options):
        large_weight: float = option(0.2, "Weight of the large crop's contrastive loss.", minimum=0)
        small_weight: float = option(0.8, "Weight of the small crops' contrastive loss.", minimum=0)
        small_crops: int = option(
            4, "Number of small crops, each at half the image size.", minimum=1, maximum=32
        )
        queue: int = option(8192, "Maximum number of keys in the queue.", minimum=1)
        momentum: float = option(0.999, "Momentum of the key encoder.", minimum=0, maximum=1)
        temperature: float = option(0.07, "Temperature of the contrastive loss.", minimum=1e-3)

    needs: ClassVar = {"projector": "head"}
    options: Options
    keys: Tensor
    key_labels: Tensor

    def begin_task(self, task: Task[Example], model: Model) -> None:
        self.slow = copy.deepcopy(model).requires_grad_(False).train()
        assert isinstance(model.head, SavcHead)
        self.register_buffer("keys", torch.zeros(0, model.head.options.projection).to(model.device))
        self.register_buffer("key_labels", torch.zeros(0, dtype=torch.long).to(model.device))

    def end_task(self, task: Task[Example], model: Model) -> None:
        del self.slow, self.keys, self.key_labels

    def forward(self, batch: Batch, outputs: Outputs, model: Model) -> Tensor:
        assert isinstance(model.head, SavcHead)
        options, side_length = self.options, batch.images.shape[-1]
        labels = torch.cat([2 * batch.labels, 2 * batch.labels + 1])
        rotated = model(rotate_180(batch.images)).features.pooled
        logits = model.head.compute_rotation_logits(torch.cat([outputs.features.pooled, rotated]))

        def project_crops(
            network: Model,
            area: tuple[float, float],
            side_length: int,
            config: ForwardConfig | None = None,
        ) -> Tensor:
            head = network.head
            assert isinstance(head, SavcHead)
            crops = sample_crops(batch.images, area, side_length)
            pooled = network(torch.cat([crops, rotate_180(crops)]), config).features.pooled
            return F.normalize(head.projector(pooled[:, : head.feature_dim]), dim=1)

        with torch.no_grad():
            for key_parameter, query_parameter in zip(
                self.slow.parameters(), model.parameters(), strict=True
            ):
                key_parameter.lerp_(query_parameter, 1 - options.momentum)
            keys = project_crops(
                self.slow, LARGE_AREA, side_length, model.forward_config.for_teacher()
            )
        is_positive = F.pad(labels[:, None] == self.key_labels, (1, 0), value=True)

        def contrast_with_keys(queries: Tensor) -> Tensor:
            own_similarity = (queries * keys).sum(dim=1, keepdim=True)
            similarities = torch.cat([own_similarity, queries @ self.keys.T], dim=1)
            return compute_contrastive_loss(similarities / options.temperature, is_positive)

        large_loss = contrast_with_keys(project_crops(model, LARGE_AREA, side_length))
        small_losses = [
            contrast_with_keys(project_crops(model, SMALL_AREA, side_length // 2))
            for _ in range(options.small_crops)
        ]
        self.keys = torch.cat([keys, self.keys])[: options.queue]
        self.key_labels = torch.cat([labels, self.key_labels])[: options.queue]
        contrastive_loss = (
            options.large_weight * large_loss
            + options.small_weight * torch.stack(small_losses).mean()
        )
        return F.cross_entropy(logits, labels) + contrastive_loss
