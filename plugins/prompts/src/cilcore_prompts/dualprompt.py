"""Implements DualPrompt (Wang et al., ECCV 2022)."""

import attrs
import torch
from torch import Tensor, nn

from cilcore import Features, InputError, option
from cilcore.numerics import cosines
from cilcore_prompts.frozen import FrozenVit, forward_with_prefix


class DualPrompt(FrozenVit):
    """Prefix tuning with a shared G-prompt in the first blocks and a task's E-prompt in the next.

    Training uses the current task's E-prompt. Inference selects, for each image, the E-prompt
    whose key is nearest to the query.

    Attributes:
        general: The G-prompt, [general_blocks, 2, length, d].
        experts: One E-prompt per task, each [expert_blocks, 2, length, d].
        keys: One key per task, each [d].
    """

    @attrs.frozen(kw_only=True)
    class Options(FrozenVit.Options):
        general_blocks: int = option(2, "The number of blocks with the G-prompt.", minimum=0)
        expert_blocks: int = option(
            3, "The number of subsequent blocks with an E-prompt.", minimum=1
        )
        length: int = option(
            5, "The number of key-value pairs per prefix.", minimum=1, maximum=1000
        )
        pull: float = option(1.0, "The weight λ of the query-key matching loss.", minimum=0)

    options: Options

    def __init__(self, options: Options, image_size: int) -> None:
        super().__init__(options, image_size)
        if options.general_blocks + options.expert_blocks > len(self.network.blocks):
            raise InputError(
                "backbone.expert_blocks: general_blocks + expert_blocks must be at most "
                f"{len(self.network.blocks)}, the depth of {options.model}, "
                f"got {options.general_blocks} + {options.expert_blocks}"
            )
        self.general = nn.Parameter(self._initialize_prompt(options.general_blocks))
        self.experts, self.keys = nn.ParameterList(), nn.ParameterList()

    def _initialize_prompt(self, block_count: int) -> Tensor:
        return 2 * torch.rand(block_count, 2, self.options.length, self.width) - 1

    def grow(self, tasks: int) -> None:
        """Add a key and an E-prompt, which starts as a copy of the previous task's."""
        if tasks > 1:
            self.experts.append(self.experts[-1].detach().clone())
        else:
            self.experts.append(self._initialize_prompt(self.options.expert_blocks))
        self.keys.append(2 * torch.rand(self.width) - 1)

    def forward(self, images: Tensor) -> Features:
        """Return [B, d] features and, in training, the matching loss -λ · cos(query, key)."""
        tokens, penalty = self.embed_patches(images), None
        query, batch_size = self.compute_query(tokens), images.shape[0]
        if self.training:
            experts = self.experts[-1].expand(batch_size, -1, -1, -1, -1)
            penalty = -self.options.pull * cosines(query, self.keys[-1][None]).float().mean()
        else:
            task_indices = cosines(query, torch.stack(list(self.keys))).argmax(dim=1)
            experts = torch.stack(list(self.experts))[task_indices]
        prefixes = [
            *(prefix.expand(batch_size, -1, -1, -1) for prefix in self.general),
            *experts.unbind(1),
        ]
        for index, block in enumerate(self.network.blocks):
            tokens = (
                forward_with_prefix(block, tokens, prefixes[index])
                if index < len(prefixes)
                else block(tokens)
            )
        return Features(self.pool_tokens(tokens), penalty=penalty)
