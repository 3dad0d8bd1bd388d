"""Creates grayscale thumbnails, and implements the filters that extract their texture."""

import functools
from collections.abc import Callable, Sequence

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from cilcore.data.preprocessing import compute_pixel_digest
from cilcore.data.tensor_store import TensorStore
from cilcore.pictures import resize

SMALL_SIDE_LENGTH, LARGE_SIDE_LENGTH = 64, 128
TensorLoader = Callable[[], Tensor]


@attrs.frozen
class Thumbnails:
    """The data that is retained for one image during the duplicate search."""

    size: tuple[int, int]
    """The original height and width."""
    digest: str
    small: TensorLoader
    large: TensorLoader | None
    """None if it was not requested, or the image is too small."""


def make_thumbnails(image: Tensor, store: TensorStore, *, with_large: bool) -> Thumbnails:
    """Create square uint8 thumbnails in `store`. A float image is min-max scaled to [0, 255]."""
    height, width = image.shape[1:]
    side_length = (
        LARGE_SIDE_LENGTH
        if with_large and min(height, width) >= LARGE_SIDE_LENGTH * 3 // 4
        else SMALL_SIDE_LENGTH
    )
    gray = resize(image, side_length, side_length).float().mean(dim=0)
    if image.dtype != torch.uint8:
        gray = 255 * (gray - gray.min()) / (gray.max() - gray.min()).clamp(min=1e-30)
    large = store.put(gray.round().byte()) if side_length == LARGE_SIDE_LENGTH else None
    small = (
        quantize_values(resize(gray[None].double(), SMALL_SIDE_LENGTH, SMALL_SIDE_LENGTH)[0])
        if large
        else gray
    )
    return Thumbnails(
        (height, width), compute_pixel_digest(image), store.put(small.round().byte()), large
    )


def load_thumbnails(loaders: Sequence[TensorLoader], rows: Tensor) -> Tensor:
    """Load the thumbnails at the indices `rows` as a float32 tensor, [N, S, S]."""
    return torch.stack([loaders[row]() for row in rows.tolist()]).float()


def apply_gaussian_blur(images: Tensor, sigma: float) -> Tensor:
    """Blur [N, S, S] `images` with a Gaussian of standard deviation `sigma`, in pixels."""
    kernel = _make_gaussian_matrix(images.shape[-1], sigma, images.dtype)
    return kernel @ images @ kernel.T


@functools.cache
def _make_gaussian_matrix(side_length: int, sigma: float, dtype: torch.dtype) -> Tensor:
    offsets = (torch.arange(side_length)[:, None] - torch.arange(side_length)).to(dtype) / sigma
    # The tails are truncated, as multiplying by subnormal numbers is very slow.
    return F.normalize(torch.where(offsets.abs() < 4, (-offsets.square() / 2).exp(), 0), p=1, dim=1)


def extract_detail(images: Tensor, sigma: float, contrast_sigma: float, floor: float) -> Tensor:
    """High-pass filter `images` and normalize local contrast, so faint texture weighs as edges do.

    Args:
        images: [N, S, S].
        sigma: The standard deviation of the blur that is subtracted.
        contrast_sigma: The standard deviation of the window that measures local contrast.
        floor: The minimum contrast, which limits the amplification of flat regions.
    """
    fine = images - apply_gaussian_blur(images, sigma)
    return fine / (apply_gaussian_blur(fine.square(), contrast_sigma) + floor**2).sqrt()


def remove_lines(images: Tensor) -> Tensor:
    """Subtract the mean of each column and of each row from [N, S, S] `images`."""
    images = images - images.mean(dim=1, keepdim=True)
    return images - images.mean(dim=2, keepdim=True)


def quantize_values(values: Tensor) -> Tensor:
    """Round float64 `values` to float32 multiples of 2⁻¹⁴, dropping CPU-dependent digits."""
    return (values * 2**14).round_().float().mul_(2**-14)


def quantize_descriptors(patches: Tensor) -> Tensor:
    """Convert [..., D] `patches` from `quantize_values` to zero-mean int8 vectors of norm 127."""
    patches = patches.double()
    return (127 * F.normalize(patches - patches.mean(dim=-1, keepdim=True), dim=-1)).round().char()
