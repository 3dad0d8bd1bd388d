"""Provides the frozen Vision Transformer base class, and prefix tuning of its blocks."""

from typing import Any

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from cilcore_timm.backbones import Vit


class FrozenVit(Vit):
    """A ViT with frozen weights. Only the parameters that a subclass adds are trained."""

    @attrs.frozen(kw_only=True)
    class Options(Vit.Options):
        def __attrs_post_init__(self) -> None:
            super().__attrs_post_init__()
            if self.depths:
                raise ValueError(
                    "depths must be empty because this backbone pools only its last block, "
                    f"got {list(self.depths)}"
                )

    def __init__(self, options: Options, image_size: int) -> None:
        super().__init__(options, image_size)
        self.network.requires_grad_(False)

    @torch.no_grad()
    def compute_query(self, tokens: Tensor) -> Tensor:
        """Return the [B, d] features of [B, N, d] tokens, without any prompt or adapter."""
        return self.pool_tokens(self.network.blocks(tokens)).float()


def forward_with_prefix(block: Any, tokens: Tensor, prefix: Tensor) -> Tensor:
    """Run a transformer block with extra keys and values prepended in its attention.

    Args:
        block: A timm Vision Transformer block.
        tokens: [B, N, d].
        prefix: [B, 2, length, d], the keys and then the values.

    Returns:
        The output tokens, [B, N, d].
    """
    attention, (_, token_count, feature_dim) = block.attn, tokens.shape
    head_shape = (attention.num_heads, feature_dim // attention.num_heads)
    projected = attention.qkv(block.norm1(tokens)).view(-1, token_count, 3, *head_shape)
    queries, keys, values = projected.permute(2, 0, 3, 1, 4).unbind()
    head_prefix = prefix.unflatten(3, head_shape).permute(1, 0, 3, 2, 4).to(keys.dtype)
    keys = torch.cat([head_prefix[0], attention.k_norm(keys)], dim=2)
    weights = F.softmax(attention.scale * attention.q_norm(queries) @ keys.mT, dim=3)
    attended = (weights @ torch.cat([head_prefix[1], values], dim=2)).transpose(1, 2).flatten(2)
    tokens = tokens + block.ls1(attention.proj(attended))
    result: Tensor = tokens + block.ls2(block.mlp(block.norm2(tokens)))
    return result
