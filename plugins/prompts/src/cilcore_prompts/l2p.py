"""Implements Learning to Prompt (L2P; Wang et al., CVPR 2022)."""

import attrs
import torch
from torch import Tensor, nn

from cilcore import Features, option
from cilcore.numerics import cosines
from cilcore_prompts.frozen import FrozenVit


class L2p(FrozenVit):
    """Prepends to each image's tokens the prompts whose keys are nearest to its query.

    The features are the mean of the prompts' output tokens. Selection is per image, and does not
    depend on the rest of the batch.

    Attributes:
        keys: [M, d].
        prompts: The prompt pool, [M, length, d].
    """

    @attrs.frozen(kw_only=True)
    class Options(FrozenVit.Options):
        pool: int = option(10, "The number of prompts M in the pool.", minimum=1, maximum=1000)
        chosen: int = option(5, "The number of prompts N selected per image.", minimum=1)
        length: int = option(5, "The number of tokens per prompt.", minimum=1, maximum=1000)
        pull: float = option(0.1, "The weight λ of the query-key matching loss.", minimum=0)

        def __attrs_post_init__(self) -> None:
            super().__attrs_post_init__()
            if self.chosen > self.pool:
                raise ValueError(f"chosen must be at most pool ({self.pool}), got {self.chosen}")

    options: Options

    def __init__(self, options: Options, image_size: int) -> None:
        super().__init__(options, image_size)
        self.keys = nn.Parameter(2 * torch.rand(options.pool, self.width) - 1)
        self.prompts = nn.Parameter(2 * torch.rand(options.pool, options.length, self.width) - 1)

    def forward(self, images: Tensor) -> Features:
        """Return [B, d] features, and the matching loss -λ · Σ cos(query, key) over the top N."""
        tokens = self.embed_patches(images)
        query = self.compute_query(tokens)
        similarities, indices = cosines(query, self.keys).topk(self.options.chosen, dim=1)
        prompts = self.prompts[indices].flatten(1, 2)
        outputs = self.network.norm(self.network.blocks(torch.cat([prompts, tokens], dim=1)))
        penalty = -self.options.pull * similarities.float().sum(dim=1).mean()
        return Features(outputs[:, : prompts.shape[1]].mean(dim=1), penalty=penalty)
