"""Loads GFNet's official checkpoint, resampling it for other input sizes."""

import math
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from cilcore_fusion.gfnet import Pyramid
from cilcore_timm.weights import load_state_dict_strict, read_tensors


def load_checkpoint(network: Pyramid, file: Path) -> None:
    """Load every tensor in `file` except the classifier's.

    Raises:
        InputError: If `file` is unreadable or does not match. `network` is then unchanged.
    """
    checkpoint = read_tensors(file)
    state = {name: tensor for name, tensor in checkpoint.items() if not name.startswith("head.")}
    for name, target in network.state_dict().items():
        saved = state.get(name)
        # Any other difference of shape is a mismatch, which is reported below.
        if saved is None or saved.shape == target.shape or saved.shape[2:] != target.shape[2:]:
            continue
        if name == "pos_embed" and math.sqrt(saved.shape[1]).is_integer():
            state[name] = resize_position_embedding(saved.float(), math.isqrt(target.shape[1]))
        elif name.endswith("complex_weight"):
            state[name] = resize_global_filter(saved.float(), len(target))
    load_state_dict_strict(network, state, file, "GFNet-H-Ti")


def resize_position_embedding(embedding: Tensor, side_length: int) -> Tensor:
    """Interpolate a [1, n², channels] position embedding to [1, side_length², channels]."""
    grid = torch.unflatten(embedding, 1, (math.isqrt(embedding.shape[1]), -1)).permute(0, 3, 1, 2)
    resized = F.interpolate(grid, side_length, mode="bicubic", antialias=True)
    return resized.flatten(2).transpose(1, 2)


def resize_global_filter(weight: Tensor, side_length: int) -> Tensor:
    """Resample a [n, n // 2 + 1, channels, 2] global filter for n = `side_length`.

    A filter samples the spectrum of a convolution kernel. This samples the same spectrum at the
    new frequencies, so the filter keeps its spatial kernel.
    """
    old_side_length = len(weight)
    kernel = torch.fft.irfft2(
        torch.view_as_complex(weight.contiguous()), s=(old_side_length, old_side_length), dim=(0, 1)
    )
    offsets = torch.fft.fftfreq(old_side_length, 1 / old_side_length)
    dft_matrix = torch.exp(-2j * math.pi * torch.outer(torch.fft.fftfreq(side_length), offsets))
    spectrum = torch.einsum(
        "uy,vx,yxc->uvc",
        dft_matrix,
        dft_matrix[: side_length // 2 + 1],
        kernel.to(dft_matrix.dtype),
    )
    return torch.view_as_real(spectrum)
