"""Wraps timm's networks as backbones."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
import timm
import torch
from timm.models.vision_transformer import Block
from torch import Tensor

from cilcore import Backbone, Features, InputError, option
from cilcore.files import sha256_of
from cilcore_timm.hub import fetch_weights
from cilcore_timm.networks import (
    check_model_name,
    create_network,
    get_architecture,
    resolve_model_config,
)
from cilcore_timm.patches import check_patch_coverage
from cilcore_timm.weights import load_without_classifier

_MODEL_HELP = "timm's name: architecture.tag, hf-hub:OWNER/NAME or local-dir:DIRECTORY."


class Timm(Backbone):
    """Any timm model without its classifier, with the input normalization of its pretrained config.

    Attributes:
        weights_key: The recipe key that download errors suggest for a local checkpoint.
        layout: The memory format of the network and its inputs.
    """

    @attrs.frozen(kw_only=True)
    class Options(Backbone.Options):
        model: str = option(attrs.NOTHING, _MODEL_HELP, check=check_model_name)
        weights: Path | None = option(None, "A .safetensors or .pth file, instead of a download.")
        pretrained: bool = option(True, "If false, start from random weights.")
        depths: tuple[int, ...] = option(
            (), "The 1-based indices of feature maps to pool and append to the features.", minimum=1
        )
        model_config: str | None = option(
            None, "Filled in from a repository's config.json, so that a saved model has it."
        )

        def __attrs_post_init__(self) -> None:
            if self.weights and not self.pretrained:
                raise ValueError(f"pretrained must be true when weights is set ({self.weights})")
            resolved = resolve_model_config(self.model, self.model_config)
            object.__setattr__(self, "model_config", resolved)

    weights_key = "backbone.weights"
    layout = torch.channels_last  # The fastest memory format for convolutions.
    options: Options
    mean: Tensor
    std: Tensor

    def __init__(self, options: Options, image_size: int) -> None:
        super().__init__(options, image_size)
        self._image_size = image_size
        self._create_network = functools.partial(
            create_network, options.model, options.model_config, image_size
        )
        try:
            self.network: Any = self._create_network().to(memory_format=self.layout)
            for name in ("mean", "std"):
                values = torch.tensor(self.network.pretrained_cfg[name], dtype=torch.float32)
                self.register_buffer(name, values.view(-1, 1, 1))
            self._check_config()
            with torch.no_grad():
                dummy_images = torch.zeros(1, 3, image_size, image_size)
                pooled = Timm.forward(self.eval(), dummy_images).pooled
        except InputError:
            raise
        except Exception as error:  # Each architecture rejects a size in its own way.
            depths_clause = f" and backbone.depths {list(options.depths)}" if options.depths else ""
            raise InputError(
                f"{options.model} fails at view.size {image_size}{depths_clause}: {error}"
            ) from error
        if pooled.ndim != 2:
            raise InputError(
                f"backbone.model: {options.model} does not pool its features, whose shape is "
                f"{list(pooled.shape)}; choose a variant that does"
            )
        self.width = pooled.shape[1]

    def _check_config(self) -> None:
        model = self.options.model
        if len(self.mean) not in (1, 3):
            raise InputError(
                f"backbone.model: {model} must have 1 or 3 input channels, got {len(self.mean)}"
            )
        map_count = len(getattr(self.network, "feature_info", ()))
        if max(self.options.depths, default=0) > map_count:
            raise InputError(
                f"backbone.depths: {model} has {map_count} feature maps, so each depth must be at "
                f"most {map_count}, got {list(self.options.depths)}"
            )

    def load_pretrained(self) -> Mapping[str, str | None]:
        options, config = self.options, self.network.pretrained_cfg
        # Not checked in __init__, because a saved model must open at its training size.
        check_patch_coverage(self.network.eval(), self._image_size, options.model)
        if not options.pretrained:
            return {options.model: None}
        tag = ".".join(filter(None, (config["architecture"], config.get("tag"))))
        tag = options.model if options.model_config else tag
        file = options.weights or fetch_weights(tag, config, self.weights_key)
        description, trained_size = options.model, config["input_size"][-1]
        if config.get("fixed_input_size") and trained_size != self._image_size:
            description += f" at view.size {self._image_size} (it is published at {trained_size})"
        load_without_classifier(self.network, self._create_network, file, description)
        return {file.name if options.weights else tag: sha256_of(file)}

    def normalize_images(self, images: Tensor) -> Tensor:
        """Normalize [B, 3, S, S] images in [0, 1] by the pretrained mean and std."""
        return ((images - self.mean) / self.std).contiguous(memory_format=self.layout)

    def forward(self, images: Tensor) -> Features:
        normalized = self.normalize_images(images)
        if not self.options.depths:
            return Features(self.network(normalized))
        indices = sorted({depth - 1 for depth in self.options.depths})
        final, stages = self.network.forward_intermediates(normalized, indices=indices, norm=True)
        pooled_outputs = [
            self.network.forward_head(final),
            *(stage.mean(dim=(2, 3)) for stage in stages),
        ]
        return Features(torch.cat(pooled_outputs, dim=1), stages)


class _FusedUnlessCpuAutocast:
    """A value for timm's `fused_attn` flag, which is evaluated on each pass.

    On a CPU, torch's fused attention has a slow backward pass in bfloat16.
    """

    def __bool__(self) -> bool:
        return not torch.is_autocast_enabled("cpu")


class Vit(Timm):
    """A Vision Transformer's class token, at any view size that is a multiple of its patch size."""

    @attrs.frozen(kw_only=True)
    class Options(Timm.Options):
        model: str = option(
            "vit_base_patch16_224.augreg_in21k", _MODEL_HELP, check=check_model_name
        )

        def __attrs_post_init__(self) -> None:
            super().__attrs_post_init__()
            architecture = get_architecture(self.model, self.model_config)
            if not timm.models.is_model_in_modules(architecture, ["vision_transformer"]):
                raise ValueError(
                    f'model {self.model} is not a plain Vision Transformer; for it, use = "timm"'
                )

    layout = torch.contiguous_format

    def __init__(self, options: Options, image_size: int) -> None:
        super().__init__(options, image_size)
        patch_size = self.network.patch_embed.patch_size[0]
        if image_size % patch_size:
            # The network would silently ignore the right and bottom edges.
            raise InputError(
                f"view.size: {options.model} requires a multiple of {patch_size}, got {image_size}"
            )
        for module in self.network.modules():
            if getattr(module, "fused_attn", False):
                module.fused_attn = _FusedUnlessCpuAutocast()

    def forward(self, images: Tensor) -> Features:
        network, last_block = self.network, self.network.blocks[-1]
        is_standard_vit = (
            type(last_block) is Block and network.global_pool == "token" and not network.attn_pool
        )
        if self.options.depths or not is_standard_vit:
            return super().forward(images)
        tokens = self.embed_patches(images)
        for block in list(network.blocks)[:-1]:
            tokens = block(tokens)
        # Only the class token is pooled, so the final MLP skips the other tokens.
        class_token = (tokens + last_block.ls1(last_block.attn(last_block.norm1(tokens))))[:, :1]
        class_token = class_token + last_block.ls2(last_block.mlp(last_block.norm2(class_token)))
        return Features(self.pool_tokens(class_token))

    def embed_patches(self, images: Tensor) -> Tensor:
        """Return the first block's input tokens [B, N, d], for [B, 3, S, S] images."""
        network = self.network
        tokens: Tensor = network.norm_pre(
            network._pos_embed(network.patch_embed(self.normalize_images(images)))
        )
        return tokens

    def pool_tokens(self, tokens: Tensor) -> Tensor:
        """Normalize and pool the last block's tokens [B, N, d] to features [B, d]."""
        pooled: Tensor = self.network.forward_head(self.network.norm(tokens))
        return pooled
