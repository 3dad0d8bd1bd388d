"""Collates a task's training examples into batches on the model's device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cilcore import pictures
from cilcore.engine.model import Model
from cilcore.runtime.devices import get_data_memory_budget, sent
from cilcore.structures import Batch, Example, Task


class BatchLoader:
    """Indexes the task's examples, followed by the replay memory.

    The images are preloaded onto an accelerator if they fit its memory budget.
    """

    def __init__(self, task: Task[Example], model: Model) -> None:
        self._examples, self._device = [*task.items, *task.memory], model.device
        self._labels = model.labels(self._examples).to(model.device)
        self._from_memory = torch.arange(len(self), device=model.device) >= len(task.items)
        images = (example.image for example in self._examples)
        byte_budget = get_data_memory_budget(model.device)
        should_preload = (
            byte_budget and len(self) * _get_packed_image_bytes(self._examples) <= byte_budget
        )
        self._images = pictures.packed(list(images)).to(model.device) if should_preload else None

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, indices: Tensor) -> Batch:
        """Return the batch at `indices`, a [B] tensor on the CPU."""
        device_indices = sent(indices, self._device)
        if self._images is None:
            batch_images = [self._examples[index].image for index in indices.tolist()]
            images = pictures.stack(batch_images, self._device)
        else:
            images = pictures.unpacked(self._images[device_indices])
        return Batch(images, self._labels[device_indices], self._from_memory[device_indices])


def _get_packed_image_bytes(examples: Sequence[Example]) -> int:
    """Return the size of one image, after promotion to the widest dtype and channel count."""
    image_by_format = {(image.dtype, len(image)): image for image in (e.image for e in examples)}
    return pictures.packed(list(image_by_format.values()))[0].nbytes
