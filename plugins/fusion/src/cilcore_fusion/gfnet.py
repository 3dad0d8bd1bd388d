"""Implements GFNet-H-Ti (Rao et al., 2021). Tensors are named as in its official checkpoint.

Inside a stage, feature maps are channels-last: [B, H, W, channels].
"""

import itertools
import operator

import torch
from timm.layers.mlp import Mlp
from torch import Tensor, nn

STAGE_CHANNELS = (64, 128, 256, 512)
DEPTHS = (3, 3, 10, 3)
STRIDES = (4, 2, 2, 2)


class GlobalFilter(nn.Module):
    """Multiplies each frequency of each channel by a learned complex weight.

    The orthonormal real 2-D Fourier transform is computed by real matrix products. At these sizes
    that is faster than an FFT, which must first transpose the channels, and it exports to ONNX.

    Attributes:
        complex_weight: The filter K [n, m, channels, 2], for side length n and m = n // 2 + 1.
        along_rows: The real DFT matrix along the width, [2m, n].
        along_columns: The complex DFT matrix along the height, [2n, 2n]. Its transpose inverts it.
        back_along_rows: The inverse real DFT matrix along the width, [n, 2m].
    """

    along_rows: Tensor
    along_columns: Tensor
    back_along_rows: Tensor

    def __init__(self, side_length: int, channel_count: int) -> None:
        super().__init__()
        bin_count = side_length // 2 + 1
        initial_weight = 0.02 * torch.randn(side_length, bin_count, channel_count, 2)
        self.complex_weight = nn.Parameter(initial_weight)
        # Each matrix is the transform of an identity, with real parts before imaginary parts.
        real_dft = torch.fft.rfft(torch.eye(side_length), dim=0, norm="ortho")
        complex_dft = torch.fft.fft(torch.eye(side_length), dim=0, norm="ortho")
        basis = torch.cat([torch.eye(bin_count), 1j * torch.eye(bin_count)], dim=1)
        imaginary_unit = torch.tensor([[0.0, -1.0], [1.0, 0.0]])
        matrices = {
            "along_rows": torch.cat([real_dft.real, real_dft.imag]),
            "along_columns": torch.kron(complex_dft.real.contiguous(), torch.eye(2))
            + torch.kron(complex_dft.imag.contiguous(), imaginary_unit),
            "back_along_rows": torch.fft.irfft(basis, side_length, dim=0, norm="ortho"),
        }
        for name, matrix in matrices.items():
            self.register_buffer(name, matrix.contiguous(), persistent=False)

    def forward(self, maps: Tensor) -> Tensor:
        """Return F⁻¹[K ⊙ F[x]] for x [B, n, n, channels] (DILHyFS, equation 1).

        The result has the shape of x, and is float32 even under autocast.
        """
        side_length, bin_count, channel_count, _ = self.complex_weight.shape
        column_shape = (-1, 2 * side_length, bin_count * channel_count)
        weight_real, weight_imag = self.complex_weight[:, None].unbind(dim=-1)
        with torch.autocast(maps.device.type, enabled=False):
            rows = maps.float().reshape(-1, side_length, channel_count)
            rows = _multiply_batch(self.along_rows, rows)
            spectrum = _multiply_batch(self.along_columns, rows.view(column_shape))
            real, imag = spectrum.view(-1, side_length, 2, bin_count, channel_count).chunk(2, dim=2)
            product = real * torch.cat([weight_real, weight_imag], dim=1)
            product = torch.addcmul(product, imag, torch.cat([-weight_imag, weight_real], dim=1))
            rows = _multiply_batch(self.along_columns.T, product.view(column_shape))
            rows = _multiply_batch(
                self.back_along_rows, rows.view(-1, 2 * bin_count, channel_count)
            )
        return rows.view(-1, side_length, side_length, channel_count)


def _multiply_batch(matrix: Tensor, batch: Tensor) -> Tensor:
    """Left-multiply each matrix of `batch` [K, n, p] by `matrix` [m, n], giving [K, m, p]."""
    return torch.bmm(matrix.expand(batch.shape[0], -1, -1), batch)


class Block(nn.Module):
    """A residual GFNet block, with layer scale γ."""

    def __init__(self, side_length: int, channel_count: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.full((channel_count,), 1e-3))
        self.norm1 = nn.LayerNorm(channel_count, eps=1e-6)
        self.filter = GlobalFilter(side_length, channel_count)
        self.norm2 = nn.LayerNorm(channel_count, eps=1e-6)
        self.mlp = Mlp(channel_count, 4 * channel_count)
        for name, parameter in self.mlp.named_parameters():
            nn.init.normal_(parameter, std=0.02 if name.endswith("weight") else 0)

    def forward(self, maps: Tensor) -> Tensor:
        """Return x + γ · MLP(LN(filter(LN(x)))), for x [B, H, W, channels]."""
        residual: Tensor = self.mlp(self.norm2(self.filter(self.norm1(maps))))
        return maps + self.gamma * residual


class PatchEmbedding(nn.Module):
    """Projects each non-overlapping patch of stride² positions to one vector."""

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.proj = nn.Conv2d(in_channels, out_channels, stride, stride)

    def forward(self, maps: Tensor) -> Tensor:
        """Map [B, in_channels, H, W] to [B, H / stride, W / stride, out_channels]."""
        embedded: Tensor = self.proj(maps)
        return embedded.permute(0, 2, 3, 1).contiguous()


class Pyramid(nn.Module):
    """The four-stage hierarchical GFNet, for a fixed image size."""

    def __init__(self, image_size: int) -> None:
        super().__init__()
        total_strides = itertools.accumulate(STRIDES, operator.mul)
        side_lengths = [image_size // stride for stride in total_strides]
        position_count = side_lengths[0] ** 2
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, position_count, STAGE_CHANNELS[0]))
        self.patch_embed = nn.ModuleList(
            map(PatchEmbedding, (3, *STAGE_CHANNELS), STAGE_CHANNELS, STRIDES)
        )
        self.blocks = nn.ModuleList(
            nn.Sequential(*(Block(side_length, channel_count) for _ in range(depth)))
            for side_length, channel_count, depth in zip(
                side_lengths, STAGE_CHANNELS, DEPTHS, strict=True
            )
        )
        self.norm = nn.LayerNorm(STAGE_CHANNELS[-1], eps=1e-6)

    def forward_stage(self, index: int, inputs: Tensor) -> Tensor:
        """Run stage `index`. Its input and output are [B, channels, H, W], as in a ResNet."""
        maps: Tensor = self.patch_embed[index](inputs)
        if index == 0:
            maps = maps + self.pos_embed.view(1, *maps.shape[1:])
        filtered: Tensor = self.blocks[index](maps)
        return filtered.permute(0, 3, 1, 2)

    def pool_features(self, last_stage: Tensor) -> Tensor:
        """Apply layer normalization and global average pooling: [B, 512, H, W] to [B, 512]."""
        normalized: Tensor = self.norm(last_stage.permute(0, 2, 3, 1))
        return normalized.mean(dim=(1, 2))
