"""Implements the GFNet backbone, and DILHyFS's fusion of it with ResNet-18."""

from collections.abc import Mapping
from pathlib import Path

import attrs
import torch
from timm.data.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from cilcore import Backbone, Features, InputError, option
from cilcore.files import sha256_of
from cilcore_fusion.checkpoint import load_checkpoint
from cilcore_fusion.gfnet import STAGE_CHANNELS, Pyramid
from cilcore_timm.backbones import Timm

_GFNET_WEIGHTS_HELP = "The official gfnet-h-ti.pth, or 'none' for an untrained GFNet."


class GfNet(Backbone):
    """GFNet-H-Ti, at any view size that is a multiple of 32."""

    @attrs.frozen(kw_only=True)
    class Options(Backbone.Options):
        gfnet_weights: Path | None = option(attrs.NOTHING, _GFNET_WEIGHTS_HELP)

    width = STAGE_CHANNELS[-1]
    options: Options
    mean: Tensor
    std: Tensor

    def __init__(self, options: Options, image_size: int) -> None:
        super().__init__(options, image_size)
        if image_size % 32:
            raise InputError(f"view.size: GFNet requires a multiple of 32, got {image_size}")
        self.network = Pyramid(image_size)
        self.register_buffer("mean", torch.tensor(IMAGENET_DEFAULT_MEAN).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(IMAGENET_DEFAULT_STD).view(3, 1, 1))

    def load_pretrained(self) -> Mapping[str, str | None]:
        if not (file := self.options.gfnet_weights):
            return {"GFNet-H-Ti": None}
        load_checkpoint(self.network, file)
        return {file.name: sha256_of(file)}

    def forward(self, images: Tensor) -> Features:
        maps, stages = (images - self.mean) / self.std, []
        for index in range(len(STAGE_CHANNELS)):
            maps = self.network.forward_stage(index, maps)
            stages.append(maps)
        return Features(self.network.pool_features(maps), stages)


class ScaleAndShift(nn.Module):
    """Fuses two branches by a per-channel affine transform of their sum."""

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(1 + 0.02 * torch.randn(channel_count))
        self.shift = nn.Parameter(0.02 * torch.randn(channel_count))

    def forward(self, resnet_features: Tensor, gfnet_features: Tensor) -> Tensor:
        """Return a · (r + g) + b (DILHyFS, equation 2).

        r, g and the result are [B, channels] or [B, channels, H, W]. a and b are [channels].
        """
        shape = (-1, *[1] * (resnet_features.ndim - 2))
        return self.scale.view(shape) * (resnet_features + gfnet_features) + self.shift.view(shape)


class Fusion(Backbone):
    """DILHyFS's dual-branch backbone: a ResNet-18 (spatial) and a frozen GFNet (spectral).

    After each of the first three stages, the fused feature map is the input of both branches. The
    fourth fusion combines their pooled vectors.
    """

    @attrs.frozen(kw_only=True)
    class Options(GfNet.Options):
        resnet_weights: Path | None = option(
            None, "A local ResNet-18 checkpoint, instead of a download."
        )
        resnet_pretrained: bool = option(True, "If false, the ResNet starts from random weights.")

        def __attrs_post_init__(self) -> None:
            self.make_resnet_options()  # Validates them when the recipe is loaded.

        def make_resnet_options(self) -> Timm.Options:
            """Return the options of the ResNet branch."""
            return Timm.Options(
                model="resnet18.tv_in1k",
                weights=self.resnet_weights,
                pretrained=self.resnet_pretrained,
            )

    width = STAGE_CHANNELS[-1]

    def __init__(self, options: Options, image_size: int) -> None:
        super().__init__(options, image_size)
        self.gfnet = GfNet(options, image_size).requires_grad_(False)
        self.resnet = Timm(options.make_resnet_options(), image_size)
        self.resnet.weights_key = "backbone.resnet_weights"
        self.fusions = nn.ModuleList(map(ScaleAndShift, STAGE_CHANNELS))

    def load_pretrained(self) -> Mapping[str, str | None]:
        return {**self.gfnet.load_pretrained(), **self.resnet.load_pretrained()}

    def forward(self, images: Tensor) -> Features:
        resnet, gfnet = self.resnet.network, self.gfnet.network
        spatial = self.resnet.normalize_images(images)
        spatial = resnet.maxpool(resnet.act1(resnet.bn1(resnet.conv1(spatial))))
        spectral, stages = (images - self.gfnet.mean) / self.gfnet.std, []
        for index, layer in enumerate((resnet.layer1, resnet.layer2, resnet.layer3)):
            spatial = spectral = self.fusions[index](
                layer(spatial), gfnet.forward_stage(index, spectral)
            )
            stages.append(spatial)
        spatial, spectral = resnet.layer4(spatial), gfnet.forward_stage(3, spectral)
        pooled = self.fusions[3](spatial.float().mean(dim=(2, 3)), gfnet.pool_features(spectral))
        return Features(pooled, [*stages, spatial])
