"""Preprocesses decoded images with a view, and hashes their pixels."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from cilcore.components.data_interfaces import View
from cilcore.pictures import centre, crop
from cilcore.structures import Box

MAX_PENDING_JOBS = 1024


def preprocess_sample(
    image: Tensor, box: Box | None, view: View, *, as_box: bool
) -> tuple[Tensor, str]:
    """Apply `view` to one sample of an image.

    Args:
        image: The decoded image, [channels, height, width].
        box: The sample's bounding box, or None for the whole image.
        view: Crops and resizes the sample.
        as_box: Whether an image without a box is treated as an already cropped box.

    Returns:
        The view's output, and the digest of the sample's pixels before the view.
    """
    box = box or (Box(0, 0, image.shape[2], image.shape[1]) if as_box else None)
    digest = compute_pixel_digest(crop(image, box))
    if view.options.window and not box:
        image = centre(image, view.options.window)
    # Clone, so that no example keeps the storage of its whole source image alive.
    return view.prepare(image, box).clone(memory_format=torch.contiguous_format), digest


def compute_pixel_digest(image: Tensor) -> str:
    """Return 16 hex digits of the SHA-256 of an image [channels, height, width]."""
    pixels = image.permute(1, 2, 0).contiguous()
    digest = hashlib.sha256(repr(tuple(pixels.shape)).encode())
    digest.update(pixels.numpy().data)
    return digest.hexdigest()[:16]


def map_in_threads[Job, Result](
    function: Callable[[Job], Result], jobs: Sequence[Job]
) -> Iterator[Result]:
    """Yield `function(job)` in order, from `torch.get_num_threads()` single-threaded workers."""
    thread_count = torch.get_num_threads()
    pool = ThreadPoolExecutor(thread_count, initializer=torch.set_num_threads, initargs=(1,))
    try:
        for start in range(0, len(jobs), MAX_PENDING_JOBS):
            yield from pool.map(function, jobs[start : start + MAX_PENDING_JOBS])
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(thread_count)
