"""Selects the compute device, the precision and the CPU kernel for linear layers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cilcore.errors import InputError
from cilcore.runtime import torchrun

MIN_CONVOLUTION_ROWS = 256
MAX_PRELOAD_BYTES = 2**32


def select_device(name: str) -> torch.device:
    """Return the device called `name`. "auto" prefers CUDA, then MPS, then the CPU.

    Under torchrun, "cuda" is the GPU of this process's local rank.

    Raises:
        InputError: The device is not available.
    """
    device_counts = {
        "cuda": torch.cuda.device_count() if torch.cuda.is_available() else 0,
        "mps": int(torch.backends.mps.is_available()),
        "cpu": 1,
    }
    available_types = [device_type for device_type, count in device_counts.items() if count]
    name = available_types[0] if name == "auto" else name
    if name == "cuda" and torchrun.get_world_size() > 1:
        name = f"cuda:{torchrun.get_local_rank()}"
    indexed_names = [
        f"{device_type}:{index}"
        for device_type in available_types
        for index in range(device_counts[device_type])
    ]
    if name not in available_types + indexed_names:
        raise InputError(
            f"no device {name!r} is available; available devices: {', '.join(indexed_names)}"
        )
    return torch.device(name)


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a CPU tensor to `device` without blocking (a non-blocking host-to-device transfer).

    Unlike a plain `Tensor.to`, this does not synchronize with a GPU.

    Args:
        tensor: A tensor on the CPU.
        device: The destination.

    Returns:
        The tensor on `device`. If that is the CPU, this is `tensor` itself.
    """
    if device.type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def get_data_memory_budget(device: torch.device) -> int:
    """Return the maximum bytes of training images to preload onto `device`: 0 except on CUDA."""
    if device.type == "cuda":
        return min(MAX_PRELOAD_BYTES, torch.cuda.mem_get_info(device)[0] // 4)
    return 0


def get_float64_device(device: torch.device) -> torch.device:
    """Return the device for solvers: `device`, or the CPU for MPS, which has no float64."""
    return torch.device("cpu") if device.type == "mps" else device


def has_fast_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has native bfloat16 kernels. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


class ConvolutionLinearMode(TorchFunctionMode):
    """On a CPU, computes a float32 linear layer as a 1 x 1 convolution.

    torch runs matrix products in MKL and convolutions in oneDNN, which is much faster on AMD CPUs.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return (_apply_linear if func is F.linear else func)(*args, **kwargs or {})


def _apply_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    row_count = input.shape[:-1].numel()
    is_supported = input.is_cpu and input.dtype == torch.float32 and weight.ndim == 2
    if (
        not is_supported
        or row_count < MIN_CONVOLUTION_ROWS
        or not torch.backends.mkldnn.is_available()
    ):
        return F.linear(input, weight, bias)
    channels_last = input.reshape(1, row_count, 1, -1).permute(0, 3, 1, 2)
    product = F.conv2d(channels_last, weight[..., None, None], bias)
    return product.permute(0, 2, 3, 1).reshape(*input.shape[:-1], -1)
