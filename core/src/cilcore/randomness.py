"""Derives independent random streams, so that no draw depends on how many preceded it."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor


def derive_seed(seed: int, *purpose: str | int) -> int:
    """Derive a deterministic 63-bit seed by hashing.

    Args:
        seed: The base seed.
        *purpose: The stream's key, such as `"train", task, stage, epoch`.
    """
    digest = hashlib.sha256(repr((seed, *purpose)).encode()).digest()
    return int.from_bytes(digest[:8], "big") >> 1


@contextmanager
def seeded(seed: int, *purpose: str | int) -> Iterator[None]:
    """Seed torch's generators for a `with` block, and restore their states on exit.

    This covers the CPU, MPS, and every CUDA device if CUDA is already initialized.

    Args:
        seed: The base seed.
        *purpose: The stream's key, as for `derive_seed`.
    """
    # torch.manual_seed would also replace the seed that the caller has queued for CUDA's lazy init.
    with ExitStack() as restore:
        derived_seed = derive_seed(seed, *purpose)
        restore.callback(torch.set_rng_state, torch.get_rng_state())
        torch.default_generator.manual_seed(derived_seed)
        if torch.cuda.is_initialized():
            restore.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
            torch.cuda.manual_seed_all(derived_seed)
        if torch.backends.mps.is_available():
            restore.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
            torch.mps.manual_seed(derived_seed)
        yield


@contextmanager
def seeded_apart(rank: int, device: torch.device) -> Iterator[None]:
    """Give each rank its own random stream in a `with` block, and keep the ranks synchronized.

    On exit the generators are restored, and the CPU's advances by one draw if the block drew any
    number. If it drew none, their states equal those of a single-process run.

    Args:
        rank: This process's rank in distributed training.
        device: The rank's device. Draws on it are detected if it is a CUDA device.
    """
    cuda_devices = [device] if device.type == "cuda" else []

    def get_rng_states() -> Tensor:
        return torch.cat([torch.get_rng_state(), *map(torch.cuda.get_rng_state, cuda_devices)])

    shared_generator = torch.Generator().set_state(torch.get_rng_state())
    with seeded(int(torch.randint(2**62, (), generator=shared_generator)), rank):
        initial_states = get_rng_states()
        yield
        has_drawn = not torch.equal(get_rng_states(), initial_states)
    if has_drawn:
        torch.randint(2**62, ())


def shuffled[T](items: Sequence[T]) -> list[T]:
    """Return `items` as a new list, in a random order drawn from torch's CPU generator."""
    return [items[index] for index in torch.randperm(len(items)).tolist()]


def sample_indices_per_class(labels: Tensor, count: int) -> Tensor:
    """Draw `count` random indices for each class in `labels`.

    Args:
        labels: The class indices, [N].
        count: The number of indices per class. An index repeats only if its class has fewer
            samples.

    Returns:
        Indices into `labels`, [class count * count], grouped by class in ascending order.
    """
    order = torch.randperm(len(labels))
    members = (order[labels[order] == label] for label in labels.unique())
    return torch.cat([indices[torch.arange(count) % len(indices)] for indices in members])
