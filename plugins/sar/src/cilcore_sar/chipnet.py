"""Defines a backbone for small one-channel SAR chips, which needs no pretrained weights."""

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilcore import Backbone, Features, option

LAYERS = ((1, 5, 2), (2, 3, 2), (2, 3, 1), (4, 3, 2), (4, 3, 1), (8, 3, 2), (8, 3, 1))
"""Each convolution's channel multiplier, kernel size and stride."""
POOLED_LAYERS = (3, 4, 6)
"""The layers that are pooled into features. Intermediate ones transfer better to new classes."""
INPUT_MEAN, INPUT_STD = 0.35, 0.2
"""The approximate mean and standard deviation of a chip's square-root amplitude."""


def _build_network(channels: int) -> nn.ModuleList:
    layers, in_channels = nn.ModuleList(), 1
    for multiplier, kernel_size, stride in LAYERS:
        out_channels = multiplier * channels
        convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2)
        convolution.bias = None
        layers.append(
            nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))
        )
        in_channels = out_channels
    return layers.to(memory_format=torch.channels_last)


class ChipNet(Backbone):
    """An ensemble of small CNNs, whose pooled feature maps are L2-normalized and concatenated.

    In training, each network processes its own shard of the batch, and the head receives only that
    network's last layer. The networks thus train independently under any head, and make different
    errors.
    """

    @attrs.frozen(kw_only=True)
    class Options(Backbone.Options):
        networks: int = option(
            3, "The number of CNNs. Set the view's `repeats` to the same value.", minimum=1
        )
        channels: int = option(
            32, "The first layer's channel count. The last layer has 8 times as many.", minimum=1
        )
        mirror: bool = option(
            True, "At inference, average the features of each image and its horizontal flip."
        )

    options: Options

    def __init__(self, options: Options, image_size: int) -> None:
        super().__init__(options, image_size)
        self.networks = nn.ModuleList(
            _build_network(options.channels) for _ in range(options.networks)
        )
        self.width = options.networks * options.channels * sum(LAYERS[i][0] for i in POOLED_LAYERS)

    def forward(self, images: Tensor) -> Features:
        gray = (images.mean(dim=1, keepdim=True) - INPUT_MEAN) / INPUT_STD
        if self.training:
            shards = zip(self.networks, gray.tensor_split(len(self.networks)), strict=True)
            last_features = [
                _pool_feature_maps(_compute_feature_maps(network, shard))[-1]
                for network, shard in shards
            ]
            padding = self.width // len(last_features) - last_features[0].shape[1]
            return Features(
                torch.block_diag(*(F.pad(features, (padding, 0)) for features in last_features))
            )
        maps = self._compute_ensemble_maps(gray)
        pooled = torch.cat(_pool_feature_maps(maps), dim=1)
        if self.options.mirror:
            flipped_maps = self._compute_ensemble_maps(gray.flip(3))
            pooled = (pooled + torch.cat(_pool_feature_maps(flipped_maps), dim=1)) / 2
        return Features(pooled, maps)

    def _compute_ensemble_maps(self, gray: Tensor) -> list[Tensor]:
        return [maps for network in self.networks for maps in _compute_feature_maps(network, gray)]


def _compute_feature_maps(network: nn.Module, maps: Tensor) -> list[Tensor]:
    """Return the [B, C, H, W] output of each of `network`'s POOLED_LAYERS."""
    outputs = [maps := layer(maps) for layer in network.children()]
    return [outputs[index] for index in POOLED_LAYERS]


def _pool_feature_maps(stages: list[Tensor]) -> list[Tensor]:
    """Return the L2-normalized [B, C] global average of each [B, C, H, W] feature map."""
    return [F.normalize(maps.float().mean(dim=(2, 3)), dim=1) for maps in stages]
