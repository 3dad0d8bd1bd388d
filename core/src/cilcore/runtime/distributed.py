"""Provides the collectives that coordinate the processes of a torchrun job.

Every rank runs the same code on the same data with the same random numbers. Only expensive work
is sharded, and only rank 0 accesses the run's files. Outside `init_distributed`, the world_size
is 1 and no function communicates.
"""

import atexit
import datetime
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, distributed

from cilcore.errors import InputError, format_truncated_list
from cilcore.runtime import torchrun

COLLECTIVE_TIMEOUT = datetime.timedelta(days=7)
"""In a sweep, a rank waits for whole runs of the others. A crash is detected immediately."""


class ProcessGroupInfo(NamedTuple):
    """This process's rank, and the world_size of its process group."""

    rank: int = 0
    size: int = 1


_active_process_group: ContextVar[ProcessGroupInfo | None] = ContextVar(
    "process_group", default=None
)


def get_process_group() -> ProcessGroupInfo:
    """Return the active process group, or rank 0 of 1 if there is none."""
    return _active_process_group.get() or ProcessGroupInfo()


@contextmanager
def init_distributed(device: torch.device) -> Iterator[None]:
    """Activate torchrun's process group, if there is one, within the context."""
    if torchrun.get_world_size() == 1:
        with disable_distributed():
            yield
        return
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        if not distributed.is_initialized():
            if device.type == "mps":
                raise InputError(
                    "torch.distributed does not support device 'mps'; use --device cpu"
                )
            backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
            distributed.init_process_group(backend, timeout=COLLECTIVE_TIMEOUT)
            atexit.register(distributed.destroy_process_group)
        with _use_process_group(
            ProcessGroupInfo(distributed.get_rank(), distributed.get_world_size())
        ):
            yield


@contextmanager
def disable_distributed() -> Iterator[None]:
    """Run as a single process, with world_size 1, within the context."""
    with _use_process_group(None):
        yield


@contextmanager
def _use_process_group(process_group: ProcessGroupInfo | None) -> Iterator[None]:
    token = _active_process_group.set(process_group)
    try:
        yield
    finally:
        _active_process_group.reset(token)


def run_on_rank_zero[T](target: T) -> T:
    """Return a proxy that calls `target`, or its methods, on rank 0 only.

    Each call through the proxy is a collective: every rank must make it, and all receive rank 0's
    result or exception. Wrap at the call site, never as a decorator, so that this stays visible.
    """
    return cast(T, _RankZeroProxy(target))


class _RankZeroProxy:
    def __init__(self, target: Any) -> None:
        self._target = target

    def __getattr__(self, name: str) -> "_RankZeroProxy":
        if not callable(method := getattr(self._target, name)):
            raise TypeError(f"a rank-zero proxy forwards only methods, and {name!r} is not one")
        return _RankZeroProxy(method)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        rank, world_size = get_process_group()
        if world_size == 1:
            return self._target(*args, **kwargs)
        outcome: list[Any] = [None, None]
        if rank == 0:
            try:
                with disable_distributed():
                    outcome[0] = self._target(*args, **kwargs)
            except Exception as error:
                outcome[1] = error
        distributed.broadcast_object_list(outcome, src=0)
        result, exception = outcome
        if exception:
            raise exception
        return result


def all_gather_objects[T](local_value: T) -> list[T]:
    """Return every rank's `local_value`, in rank order."""
    values = [local_value] * get_process_group().size
    if len(values) > 1:
        distributed.all_gather_object(values, local_value)
    return values


def check_equal_across_ranks(value: object, description: str) -> None:
    """Raise InputError on every rank if any rank's `value` differs from that of rank 0."""
    expected, *others = all_gather_objects(value)
    if differing_ranks := [str(rank) for rank, other in enumerate(others, 1) if other != expected]:
        raise InputError(
            f"{description} differ between rank 0 and rank {format_truncated_list(differing_ranks)}"
        )


def get_rank_shard[T](items: Sequence[T]) -> Sequence[T]:
    """Return this rank's round-robin shard of `items`."""
    return items[get_process_group().rank :: get_process_group().size]


def all_reduce_sum(tensor: Tensor) -> Tensor:
    """Sum `tensor` over all ranks in place, and return it."""
    if get_process_group().size > 1:
        distributed.all_reduce(tensor)
    return tensor


def broadcast_tensors(tensors: Iterator[Tensor]) -> None:
    """Overwrite each tensor with that of rank 0."""
    for tensor in tensors if get_process_group().size > 1 else ():
        distributed.broadcast(tensor, src=0)
