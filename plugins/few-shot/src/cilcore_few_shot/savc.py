"""Implements the model of SAVC (Song et al., CVPR 2023), with 180° rotations as virtual classes."""

from typing import ClassVar

import attrs
import torch
from torch import Tensor, nn

from cilcore import Features, InputError, option
from cilcore.numerics import cosines
from cilcore_few_shot.means import MeansHead
from cilcore_timm.backbones import Timm


def rotate_180(images: Tensor) -> Tensor:
    """Rotate [B, 3, S, S] images by 180°."""
    return images.flip(2, 3)


class SavcBackbone(Timm):
    """A timm backbone that appends the features of the 180° rotation at inference.

    The pooled features are [B, d] in training mode and [B, 2d] in evaluation mode.
    """

    provides = frozenset({"half-turns"})
    needs: ClassVar = {"projector": "head"}

    def __init__(self, options: Timm.Options, image_size: int) -> None:
        super().__init__(options, image_size)
        if self.network.pretrained_cfg.get("fixed_input_size"):
            raise InputError(
                f"backbone.model must accept SAVC's small crops, got {options.model}, "
                "which has a fixed input size"
            )
        self.width *= 2

    def forward(self, images: Tensor) -> Features:
        upright = super().forward(images)
        if self.training:
            return upright
        rotated = super().forward(rotate_180(images))
        return Features(torch.cat([upright.pooled, rotated.pooled], dim=1), upright.stages)


class SavcHead(MeansHead):
    """Holds a prototype per class and rotation. A score is the sum of the two cosines."""

    @attrs.frozen(kw_only=True)
    class Options(MeansHead.Options):
        projection: int = option(128, "Output dimension of the contrastive projector.", minimum=1)

    provides = MeansHead.provides | {"projector"}
    needs: ClassVar = {"half-turns": "backbone"}
    options: Options

    def __init__(self, options: Options, width: int, aligned: bool) -> None:
        super().__init__(options, width, aligned)
        self.feature_dim = feature_dim = width // 2
        self.projector = nn.Sequential(
            nn.Linear(feature_dim, feature_dim),
            nn.ReLU(),
            nn.Linear(feature_dim, options.projection),
        )

    def compute_rotation_logits(self, pooled: Tensor) -> Tensor:
        """Return [B, 2C] logits for [B, d] features. Column 2c + r is class c at rotation r."""
        return self.options.scale * cosines(
            pooled[:, : self.feature_dim], self.weight.view(-1, self.feature_dim)
        )

    def compute_training_logits(self, pooled: Tensor) -> Tensor:
        return self.compute_rotation_logits(pooled)[:, ::2]

    def compute_inference_logits(self, pooled: Tensor) -> Tensor:
        upright, rotated = map(cosines, pooled.chunk(2, dim=1), self.moments.means.chunk(2, dim=1))
        return self.options.scale * (upright + rotated)
