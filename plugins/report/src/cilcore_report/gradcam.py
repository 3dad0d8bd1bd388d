"""Implements Grad-CAM (Selvaraju et al., ICCV 2017) for convolutional networks and Transformers."""

import contextlib
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilcore import Model


def compute_grad_cam(model: Model, images: Tensor) -> Tensor | None:
    """Compute the Grad-CAM heatmap of each image's predicted class.

    The heatmap is summed over the backbone's stages. If they give none, it comes from the last
    layer that has a spatial output and a nonzero gradient.

    Args:
        model: The model to explain.
        images: [B, 3, S, S] in [0, 1].

    Returns:
        [B, S, S] in [0, 1], or None if no layer qualifies.
    """
    with torch.enable_grad(), _record_layer_outputs(model.backbone) as outputs:
        features = model.backbone(images.clone().requires_grad_())
        scores = model.block_scores(features.pooled)
        # Use the margin over the mean score, since some classifiers' scores share a large offset.
        margin = (scores.amax(dim=1) - scores.mean(dim=1)).sum()
    grid_size = next((output.shape[2] for output in outputs if output.ndim == 4), 0)
    for candidates, max_layers in ((features.stages, len(features.stages)), (outputs[::-1], 1)):
        layers = [layer for layer in candidates if layer.requires_grad]
        gradients = (
            torch.autograd.grad(margin, layers, allow_unused=True, retain_graph=True)
            if layers
            else ()
        )
        pairs = (
            (_reshape_to_maps(layer, grid_size), _reshape_to_maps(g, grid_size))
            for layer, g in zip(layers, gradients, strict=True)
        )
        usable = [(maps, g) for maps, g in pairs if maps is not None and g is not None and g.any()]
        if usable:
            weighted = (
                _compute_weighted_map(maps.detach(), g, images.shape[-1])
                for maps, g in usable[:max_layers]
            )
            heatmap = torch.stack(list(weighted)).sum(dim=0).relu()
            return heatmap / heatmap.amax(dim=(1, 2), keepdim=True).clamp(min=1e-30)
    return None


def _compute_weighted_map(maps: Tensor, gradient: Tensor, size: int) -> Tensor:
    """Return Σₖ αₖ Aₖ, upsampled to [B, S, S], where αₖ is the sum of channel k's gradient.

    `maps` (A) and `gradient` are [B, K, H, W], and `size` is S.
    """
    heatmap = (gradient.sum(dim=(2, 3), keepdim=True) * maps).sum(dim=1, keepdim=True)
    return F.interpolate(heatmap, size, mode="bilinear")[:, 0]


def _reshape_to_maps(output: Tensor | None, grid_size: int) -> Tensor | None:
    """Reshape a layer output to [B, K, H, W], or return None if it is not spatial.

    In a token sequence, the last `grid_size`² tokens are the patches.
    """
    if output is None:
        return None
    if output.ndim == 3 and output.shape[1] >= grid_size * grid_size > 1:
        return output[:, -grid_size * grid_size :].mT.reshape(len(output), -1, grid_size, grid_size)
    if output.ndim == 4 and output.shape[1] == output.shape[2] != output.shape[3]:
        output = output.permute(0, 3, 1, 2)
    return output if output.ndim == 4 and output.shape[2] == output.shape[3] > 1 else None


@contextlib.contextmanager
def _record_layer_outputs(network: nn.Module) -> Iterator[list[Tensor]]:
    """Yield a list that collects the candidate layers' outputs during a forward pass."""
    outputs: list[Tensor] = []
    # In a Transformer's last block, only the attention's input has a per-patch gradient.
    layer_types = (nn.Conv2d, nn.LayerNorm, nn.ReLU, nn.SiLU)
    with contextlib.ExitStack() as hooks:
        for layer in network.modules():
            if isinstance(layer, layer_types):
                hooks.enter_context(layer.register_forward_hook(lambda _, __, y: outputs.append(y)))
        yield outputs
