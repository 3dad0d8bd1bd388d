"""Defines the SAR augmentation that leaves the target as the only cue to the class."""

import math

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from cilcore import Batch, Box, option, sent
from cilcore.pictures import centre
from cilcore_sar.clutter import compute_target_mask, estimate_clutter_level, generate_clutter
from cilcore_sar.views import Chip


def _check_scales(scales: tuple[float, ...]) -> None:
    if 1 in scales or len(set(scales)) < len(scales):
        raise ValueError(f"must be distinct and must not include 1, got {list(scales)}")


class TargetChip(Chip):
    """Augments SAR chips with random clutter, rotation, translation and gain.

    Background clutter differs between collections, so it leaks the label of a class that was
    collected separately. Each class is also rescaled into virtual classes, so that the features
    encode target size, which distinguishes many later classes.
    """

    @attrs.frozen(kw_only=True)
    class Options(Chip.Options):
        inner: float = option(
            0.82,
            "The side length of the center crop, as a fraction of `window`.",
            minimum=0.1,
            maximum=1,
        )
        turn: float = option(15.0, "The maximum rotation, in degrees.", minimum=0, maximum=180)
        shift: float = option(
            0.05, "The maximum translation, as a fraction of the side length.", minimum=0
        )
        gain: float = option(1.2, "The maximum gain on a chip's amplitude.", minimum=1)
        ground_gain: float = option(
            1.6, "The maximum additional gain on the background clutter.", minimum=1
        )
        new_ground: float = option(
            0.5,
            "The probability of replacing the background with synthetic clutter.",
            minimum=0,
            maximum=1,
        )
        sizes: tuple[float, ...] = option(
            (0.75, 0.87, 1.15, 1.33),
            "Scale factors. Each one makes a virtual class of each class.",
            minimum=0.1,
            check=_check_scales,
        )
        repeats: int = option(
            1, "The number of augmented copies of each sample in a batch.", minimum=1, maximum=100
        )

    options: Options

    @classmethod
    def forms(cls, options: Options) -> int:
        return 1 + len(options.sizes)

    def prepare(self, picture: Tensor, box: Box | None) -> Tensor:
        if self.options.window and not box:
            picture = centre(picture, max(1, round(self.options.inner * self.options.window)))
        return super().prepare(picture, box)

    def vary(self, images: Tensor) -> Tensor:
        return self._augment_images(images, torch.ones(len(images)))

    def augment(self, batch: Batch) -> Batch:
        repeats, scales = self.options.repeats, torch.tensor([1, *self.options.sizes])
        forms = torch.randint(len(scales), (repeats * len(batch.labels),))
        images = self._augment_images(batch.images[:, :1].repeat(repeats, 1, 1, 1), scales[forms])
        labels = len(scales) * batch.labels.repeat(repeats) + sent(forms, images.device)
        return Batch(images, labels, batch.from_memory.repeat(repeats))

    def _augment_images(self, images: Tensor, scales: Tensor) -> Tensor:
        """Augment [B, C, S, S] images, enlarged by [B] `scales`, and return [B, 3, S, S]."""
        options = self.options
        chips = super().vary(images[:, :1]).clamp(min=0).pow(1 / options.power)

        def sample_gain(max_gain: float) -> Tensor:
            log_gains = _sample_uniform(math.log(max_gain), len(chips), 1, 1, 1)
            return sent(log_gains.exp(), chips.device)

        is_synthetic = sent(torch.rand(len(chips), 1, 1, 1) < options.new_ground, chips.device)
        synthetic = estimate_clutter_level(chips) * generate_clutter(chips)
        clutter = torch.where(is_synthetic, synthetic, chips) * sample_gain(options.ground_gain)
        chips = torch.lerp(clutter, chips, compute_target_mask(chips))
        grid = self._sample_affine_grid(chips, scales)
        # Interpolation would blur the speckle, so training chips would differ from test chips.
        warped = F.grid_sample(chips, grid, "nearest", "reflection", False)
        max_amplitude = chips.amax(dim=(2, 3), keepdim=True).clamp(min=1)
        saturated = torch.minimum(warped * sample_gain(options.gain), max_amplitude)
        return saturated.pow(options.power).expand(-1, 3, -1, -1)

    def _sample_affine_grid(self, chips: Tensor, scales: Tensor) -> Tensor:
        """Return the [B, S, S, 2] sampling grid of a random rotation and translation."""
        angles = _sample_uniform(math.radians(self.options.turn), len(chips))
        cos, sin = angles.cos() / scales, angles.sin() / scales
        shift_x, shift_y = _sample_uniform(2 * self.options.shift, 2, len(chips))
        matrices = torch.stack([cos, -sin, shift_x, sin, cos, shift_y], dim=1).view(-1, 2, 3)
        return F.affine_grid(sent(matrices, chips.device), list(chips.shape), align_corners=False)


def _sample_uniform(limit: float, *shape: int) -> Tensor:
    """Return a tensor of `shape`, uniform in [-limit, limit)."""
    return limit * (2 * torch.rand(shape) - 1)
