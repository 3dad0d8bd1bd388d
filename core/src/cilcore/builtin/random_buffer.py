"""Implements a replay buffer that selects exemplars at random."""

from collections import defaultdict
from collections.abc import Sequence

from cilcore import Buffer, Embed, Example
from cilcore.grouping import in_turn
from cilcore.randomness import shuffled


class RandomBuffer(Buffer):
    """Random exemplars, with an equal quota per class. Unused quota goes to the other classes."""

    options: Buffer.Options

    def select(
        self, memory: Sequence[Example], new: Sequence[Example], embed: Embed
    ) -> Sequence[Example]:
        by_class = defaultdict(list)
        for example in shuffled([*memory, *new]):
            by_class[example.label].append(example)
        return in_turn(by_class.values(), self.options.size)
