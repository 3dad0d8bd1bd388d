"""Defines the settings of a model's training pass."""

import attrs


@attrs.frozen(kw_only=True)
class ForwardConfig:
    """How `Model.forward` runs the backbone. The default is one eager float32 pass."""

    mixed_precision: bool = False
    """Whether the backbone runs under bfloat16 autocast."""
    micro_batch_size: int = 0
    """The maximum number of images whose activations are held at once; 0 for no limit."""
    use_compile: bool = False
    """Whether the backbone runs through `torch.compile`."""

    def for_teacher(self) -> "ForwardConfig":
        """Return the config for a gradient-free copy of the model: only the precision is kept."""
        return ForwardConfig(mixed_precision=self.mixed_precision)
