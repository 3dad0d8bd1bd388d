"""Reads checkpoints, and loads them atomically: every tensor or none."""

import argparse
import pickle
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import timm.models
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from cilcore import InputError
from cilcore.errors import format_truncated_list

STATE_DICT_KEYS = ("state_dict_ema", "model_ema", "state_dict", "model", "model_state_dict")
"""Where training scripts put the weights in a checkpoint, in order of preference."""


def read_tensors(file: Path) -> dict[str, Tensor]:
    """Read a safetensors or PyTorch checkpoint, whatever its suffix. No code in it is run.

    Raises:
        InputError: If `file` is neither, or contains anything but tensors.
    """
    try:
        with file.open("rb") as stream:
            # A safetensors file starts with an 8-byte length, and then its JSON header.
            if stream.read(9)[8:] == b"{":
                checkpoint: Any = safetensors.torch.load_file(file)
            else:
                stream.seek(0)
                # Training scripts save their arguments beside the weights.
                with torch.serialization.safe_globals([argparse.Namespace]):
                    checkpoint = torch.load(stream, map_location="cpu", weights_only=True)
        nested = (checkpoint.get(key) for key in STATE_DICT_KEYS)
        state = next((entry for entry in nested if isinstance(entry, dict)), checkpoint)
        tensors = {name: t.detach() for name, t in timm.models.clean_state_dict(state).items()}
    except pickle.UnpicklingError as error:
        raise InputError(
            f"cannot read {file}: it is not a checkpoint that loads without running code. If it "
            "contains other objects or predates PyTorch 1.6, and you trust it, load it with "
            "weights_only=False and save just its state dict with torch.save"
        ) from error
    except Exception as error:  # A file that is not a checkpoint fails in many ways.
        raise InputError(
            f"cannot read {file} as a .safetensors or .pth file of tensors ({type(error).__name__})"
        ) from error
    if not tensors:
        raise InputError(f"cannot read {file} as weights: it contains no tensors")
    return tensors


def load_without_classifier(
    network: Any, create_network: Callable[..., Any], file: Path, model: str
) -> None:
    """Load all of a checkpoint but its classifier, converted as timm converts it.

    Args:
        network: A timm network with `num_classes=0`.
        create_network: Builds that network again, given further `timm.create_model` arguments.
        file: The checkpoint.
        model: The model's name, for error messages.

    Raises:
        InputError: If any other tensor is missing, unexpected or of the wrong shape. `network`
            is then unchanged.
    """
    original = read_tensors(file)
    try:
        reference, state = _convert_with_timm(original, create_network)
    except Exception as error:  # Each architecture's filter fails in its own way.
        raise InputError(f"the weights in {file} do not match {model}: {error}") from error

    # timm also resamples patches of another size. Only FlexiViT is trained for that.
    if "flexivit" not in network.pretrained_cfg["architecture"]:
        for name, tensor in original.items():
            is_patch_kernel = "patch_embed" in name and tensor.ndim == 4 and name in state
            if is_patch_kernel and tensor.shape[2:] != state[name].shape[2:]:
                state[name] = tensor

    expected = network.state_dict()
    # A classifier may have more layers than `pretrained_cfg` names, such as a norm or an MLP.
    with_classifier = create_network(num_classes=1000, device="meta").state_dict()
    layers = network.pretrained_cfg.get("classifier") or ()
    layers = (layers,) if isinstance(layers, str) else layers
    prefixes = tuple(f"{layer}." for layer in (*layers, "AuxLogits"))  # Inception's auxiliary head.
    state = {
        name: tensor
        for name, tensor in state.items()
        if name in expected or not (name in with_classifier or name.startswith(prefixes))
    }
    # What a filter takes from the reference network is on the meta device. As a buffer, that is a
    # derived table, which `network` has too. As a parameter, it is a missing weight.
    derived = {name for name, tensor in state.items() if tensor.is_meta}
    state = {name: tensor for name, tensor in state.items() if name not in derived}
    for name, buffer in network.named_buffers():
        # Older checkpoints lack batch normalization's counters.
        if name in derived or name.endswith("num_batches_tracked"):
            state.setdefault(name, buffer)
    load_state_dict_strict(network, state, file, model)
    _match_batch_norm_epsilon(network, reference)


class _LoadInterceptedError(Exception):
    """Carries the network and the state dict that timm was about to load into it."""


def _convert_with_timm(
    state: dict[str, Tensor], create_network: Callable[..., Any]
) -> tuple[nn.Module, dict[str, Tensor]]:
    """Run timm's pretrained loading on the meta device, up to its call of `load_state_dict`.

    That renames tensors and resamples position embeddings with the filter that each variant
    chooses. timm exposes neither the filter nor its result, and without a classifier its own load
    is not strict. So the result is intercepted, for `load_state_dict_strict`.
    """
    thread_id, parents = threading.get_ident(), set[nn.Module]()

    def intercept_load(module: nn.Module, converted: Mapping[str, Tensor], *_: object) -> None:
        raise _LoadInterceptedError(module, converted)

    def register_interceptor(parent: nn.Module, *_: object) -> None:
        if threading.get_ident() == thread_id and parent not in parents:
            parents.add(parent)
            parent.register_load_state_dict_pre_hook(intercept_load)

    try:
        with register_module_module_registration_hook(register_interceptor):
            overlay = {"state_dict": state, "source": None}
            create_network(pretrained=True, pretrained_cfg_overlay=overlay, device="meta")
    except _LoadInterceptedError as intercepted:
        reference, converted = intercepted.args
        return reference, dict(converted)
    raise RuntimeError("timm did not call load_state_dict")


@torch.no_grad()
def _match_batch_norm_epsilon(network: nn.Module, reference: nn.Module) -> None:
    """Add any difference of `eps` to `running_var`, which unlike `eps` is saved with the model.

    timm builds FBNet-C with a larger `eps` only when it loads the weights itself.
    """
    for name, module in network.named_modules():
        if isinstance(module, nn.BatchNorm2d) and module.running_var is not None:
            module.running_var += reference.get_submodule(name).eps - module.eps  # type: ignore[operator]


def load_state_dict_strict(
    network: nn.Module, state: Mapping[str, Tensor], file: Path, model: str
) -> None:
    """Load `state` only if its names and shapes match those of `network` exactly.

    Args:
        network: The module to load into.
        state: The checkpoint's tensors.
        file: The checkpoint's path, for error messages.
        model: The model's name, for error messages.

    Raises:
        InputError: Listing the mismatched tensors. `network` is then unchanged.
    """
    expected = network.state_dict()
    mismatches = {
        "missing": [name for name in expected if name not in state],
        "unexpected": [name for name in state if name not in expected],
        "of the wrong shape": [
            name
            for name, tensor in expected.items()
            if state.get(name, tensor).shape != tensor.shape
        ],
    }
    details = "; ".join(
        f"{len(names)} {kind} ({format_truncated_list(names)})"
        for kind, names in mismatches.items()
        if names
    )
    if details:
        raise InputError(f"the weights in {file} do not match {model}. Tensors: {details}")
    network.load_state_dict(state)
