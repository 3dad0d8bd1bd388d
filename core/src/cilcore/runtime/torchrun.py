"""Reads the environment that torchrun sets, without importing torch."""

import os


def get_rank() -> int:
    """Return this process's global rank, or 0 if torchrun did not start it."""
    return _read_variable("RANK", default=0)


def get_local_rank() -> int:
    """Return this process's rank on its machine, or 0 if torchrun did not start it."""
    return _read_variable("LOCAL_RANK", default=0)


def get_world_size() -> int:
    """Return the job's number of processes, or 1 if torchrun did not start this one."""
    return _read_variable("WORLD_SIZE", default=1)


def _read_variable(name: str, default: int) -> int:
    return int(os.environ[name]) if "TORCHELASTIC_RUN_ID" in os.environ else default
