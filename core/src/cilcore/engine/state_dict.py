"""Collects, serializes and restores the state dicts of named modules."""

from collections.abc import Mapping

import safetensors.torch
import torch
from torch import Tensor, nn

from cilcore.components.interfaces import Backbone


def collect_state_dict(modules: Mapping[str, nn.Module]) -> dict[str, Tensor]:
    """Return one state dict for all `modules`, with each key prefixed by its module's name."""
    return dict(nn.ModuleDict(modules).state_dict())


def serialize_tensors(
    tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None
) -> bytes:
    """Return the bytes of a safetensors file that holds `tensors` and `metadata`."""
    cpu_tensors, storage_pointers = {}, set()
    for name, tensor in tensors.items():
        # safetensors rejects tensors that share memory.
        is_shared = tensor.untyped_storage().data_ptr() in storage_pointers
        storage_pointers.add(tensor.untyped_storage().data_ptr())
        cpu_tensors[name] = tensor.to("cpu", copy=is_shared).contiguous(
            memory_format=torch.contiguous_format
        )
    return safetensors.torch.save(cpu_tensors, metadata)


def select_by_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors whose keys start with `prefix` and a dot, with both removed."""
    start = f"{prefix}."
    return {key.removeprefix(start): t for key, t in tensors.items() if key.startswith(start)}


def restore_state_dict(modules: Mapping[str, nn.Module], tensors: Mapping[str, Tensor]) -> None:
    """Load the output of `collect_state_dict` into `modules`. No key may be missing."""
    for module_name, module in modules.items():
        state = select_by_prefix(module_name, tensors)
        if not isinstance(module, Backbone):
            # A solver's or a loss's buffers have data-dependent shapes.
            for name, buffer in module.named_buffers():
                if name in state and state[name].shape != buffer.shape:
                    buffer.data = buffer.new_empty(state[name].shape)
        module.load_state_dict(state)
