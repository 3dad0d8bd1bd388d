"""Defines a buffer, which selects the exemplars that later tasks replay."""

from collections.abc import Sequence

import attrs

from cilcore import Buffer, Embed, Example, option
from cilcore.grouping import in_turn


class TemplateComponent(Buffer):
    """Keeps the samples nearest to their class mean, with an equal quota for each class."""

    @attrs.frozen(kw_only=True)
    class Options(Buffer.Options):
        furthest: bool = option(False, "Keep the samples furthest from the mean instead.")

    options: Options

    def select(
        self, memory: Sequence[Example], new: Sequence[Example], embed: Embed
    ) -> Sequence[Example]:
        """Return at most `size` exemplars. `embed` maps N examples to [N, d] features."""
        ranked, candidates = [], [*memory, *new]
        for label in dict.fromkeys(example.label for example in candidates):
            members = [example for example in candidates if example.label == label]
            features = embed(members)
            distances = (features - features.mean(dim=0)).norm(dim=1)
            order = distances.argsort(descending=self.options.furthest, stable=True)
            ranked.append([members[row] for row in order.tolist()])
        return in_turn(ranked, self.options.size)
