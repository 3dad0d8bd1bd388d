"""Defines the contracts of the data components: buffers, streams, data sources and views."""

from collections.abc import Sequence

import safetensors.torch
import torch
from torch import Tensor

from cilcore import pictures
from cilcore.components.data_interfaces import DataSource, View
from cilcore.engine.learner import Learner
from cilcore.engine.state_dict import collect_state_dict, restore_state_dict, serialize_tensors
from cilcore.randomness import seeded
from cilcore.structures import Batch, Box, Example, Sample, Task
from cilcore.testing.contract import Contract, find_changed_tensors, make_task


class BufferContract(Contract):
    """Tests a `Buffer`: its size limit, determinism and saved state."""

    kind = "buffer"

    def select_exemplar_ids(self) -> list[Sequence[str]]:
        """Return the selected ids of a buffer of size 20, after each of two tasks.

        The first task has one class of 50 samples. The second has classes of 3 and 1 samples.
        """
        spec = self.make_tiny_recipe(buffer={"size": 20}).method.buffer
        assert spec
        buffer, ids = spec.build(), []
        memory: Sequence[Example] = ()
        with seeded(0):
            for task in (make_task(a=50), make_task(b=3, c=1)):
                memory = buffer.select(memory, task.items, _embed_pixels)
                ids.append([example.id for example in memory])
        return list(ids)

    def test_selection_is_bounded_and_unique(self) -> None:
        """Check that `select` returns between 1 and `size` distinct examples."""
        for ids in self.select_exemplar_ids():
            assert 0 < len(ids) <= 20, f"`select` must return 1 to 20 examples, got {len(ids)}"
            assert len(set(ids)) == len(ids), "`select` returned a duplicate example"

    def test_evicted_samples_do_not_return(self) -> None:
        """Check that `select` never returns a sample that an earlier call evicted."""
        first, second = self.select_exemplar_ids()
        restored_ids = [id_ for id_ in second if id_.startswith("a") and id_ not in first]
        assert not restored_ids, f"`select` returned evicted examples: {restored_ids}"

    def test_selection_is_deterministic(self) -> None:
        """Check that equal seeds give equal exemplars."""
        assert self.select_exemplar_ids() == self.select_exemplar_ids(), (
            "draw all random numbers from torch"
        )

    def test_state_survives_save_and_load(self) -> None:
        """Check that a reloaded buffer selects the same exemplars as the original."""
        method = self.make_tiny_recipe(buffer={"size": 8}, train={"epochs": 0}).method
        learner, reloaded = (Learner(method, 0, torch.device("cpu")) for _ in range(2))
        learner.learn(make_task(a=30, b=10))
        reloaded.add_task(learner.model.tasks[0])
        content = serialize_tensors(collect_state_dict(learner.stateful_parts()))
        restore_state_dict(reloaded.stateful_parts(), safetensors.torch.load(content))
        reloaded.memory, reloaded.learned = learner.memory, learner.learned
        for instance in (learner, reloaded):
            instance.learn(make_task(100, a=20, c=20))
        hint = "subclass torch.nn.Module too, and register all state as buffers in __init__"
        expected_ids, ids = ([e.id for e in instance.memory] for instance in (learner, reloaded))
        assert ids == expected_ids, f"the exemplars differ after reloading: {hint}"
        differing = find_changed_tensors(
            *(collect_state_dict(instance.stateful_parts()) for instance in (learner, reloaded))
        )
        assert not differing, f"{differing} differ after reloading: {hint}"


class StreamContract(Contract):
    """Tests a `Stream`: its schedule, its samples and determinism."""

    kind = "stream"

    def make_tasks(self) -> list[Task[Sample]]:
        """Return the stream's tasks for four classes of 20 samples, three of them scheduled."""
        spec = self.make_tiny_recipe().stream.with_seeds(0)
        with seeded(0):
            return list(spec.build().tasks(_SAMPLES, [["c", "a"], ["b"]]))

    def test_tasks_follow_schedule(self) -> None:
        """Check that each task has its scheduled classes, and no sample of a later class."""
        tasks = self.make_tasks()
        classes = [list(task.classes) for task in tasks]
        assert classes == [["c", "a"], ["b"]], f"the tasks must follow `schedule`, got {classes}"
        for task, seen_classes in zip(tasks, ({"a", "c"}, {"a", "b", "c"}), strict=True):
            labels = {sample.label for sample in task.items}
            assert set(task.classes) <= labels <= seen_classes, (
                f"task {task.classes} has samples of {labels}"
            )

    def test_samples_are_unmodified_and_unique(self) -> None:
        """Check that the tasks contain only unmodified input samples, each at most once."""
        samples = [sample for task in self.make_tasks() for sample in task.items]
        assert set(samples) <= set(_SAMPLES), "`tasks` returned a modified or new sample"
        assert len(set(samples)) == len(samples), "`tasks` returned a duplicate sample"

    def test_tasks_are_deterministic(self) -> None:
        """Check that equal seeds give equal tasks."""
        assert self.make_tasks() == self.make_tasks(), "draw all random numbers from torch"


class DataContract(Contract):
    """Tests a `DataSource`. For a `Reader`, set `path` in `options` to a small data set."""

    kind = "data"

    def build_source(self) -> DataSource:
        """Build a new instance of the data source."""
        return self.make_tiny_recipe().sources[""].data.build()

    def test_scan_is_deterministic_with_unique_ids(self) -> None:
        """Check that every `scan` returns the same samples, with unique ids."""
        samples = list(self.build_source().scan().samples)
        assert samples, "`scan` returned no samples"
        assert len({sample.id for sample in samples}) == len(samples), "two samples share an id"
        assert set(self.build_source().scan().samples) == set(samples), (
            "`scan` is not deterministic"
        )

    def test_read_is_deterministic_with_valid_boxes(self) -> None:
        """Check that `read` is independent of call order, and that boxes lie inside the image."""
        source, other = self.build_source(), self.build_source()
        other.scan()
        samples = source.scan().samples[:8]
        reversed_reads = {sample.picture: other.read(sample.picture) for sample in samples[::-1]}
        for sample in samples:
            image = source.read(sample.picture)
            _check_image(image)
            assert torch.equal(image, reversed_reads[sample.picture]), (
                f"`read` is not deterministic for {sample.picture}"
            )
            left, top, right, bottom = sample.box or (0, 0, 1, 1)
            is_inside = 0 <= left < right <= image.shape[2] and 0 <= top < bottom <= image.shape[1]
            assert is_inside, f"the box of {sample.id} is empty or outside its image"


class ViewContract(Contract):
    """Tests a `View`: its preprocessing and its augmentation."""

    kind = "view"

    def build_view(self) -> View:
        """Build a new instance of the view."""
        return self.make_tiny_recipe().method.view.build()

    def test_prepare_returns_deterministic_square(self) -> None:
        """Check that `prepare` is pure, and maps any image or box to a square of `size` pixels."""
        view, rgb_image = self.build_view(), torch.randint(256, (3, 20, 50), dtype=torch.uint8)
        for image in (rgb_image, rgb_image[:1], rgb_image / 255, rgb_image[:, :1, :1]):
            for box in (None, Box(0, 0, image.shape[2], 1)):
                original, prepared = image.clone(), view.prepare(image, box)
                _check_image(prepared)
                shape, expected = tuple(prepared.shape[1:]), (view.options.size,) * 2
                assert shape == expected, f"`prepare` must return size {expected}, got {shape}"
                assert torch.equal(view.prepare(image, box), prepared), (
                    "`prepare` is not deterministic"
                )
                assert torch.equal(image, original), "`prepare` modified its input"

    def test_augment_is_seeded_and_preserves_labels(self) -> None:
        """Check that `augment` is deterministic for a seed, and preserves each image's class."""
        view, task = self.build_view(), make_task(a=4, b=4)
        prepared = [view.prepare(example.image, None) for example in task.items]
        labels, batches = torch.arange(8) // 4, []
        for _ in range(2):
            with seeded(0):
                images = pictures.stack(prepared, torch.device("cpu"))
                assert view.vary(images).shape == images.shape, "`vary` changed the shape"
                batches.append(view.augment(Batch(images, labels, labels == 1)))
        first, second = batches
        assert torch.equal(first.images, second.images), "draw all random numbers from torch"
        assert first.images.shape == (len(first.labels), *images.shape[1:]), (
            "`augment` must preserve the image shape, and return one label per image"
        )
        assert first.images.isfinite().all(), "`augment` returned NaN or infinite pixels"
        classes = first.labels // view.forms(view.options)
        assert torch.equal(classes, first.from_memory.long()), (
            "`augment` misaligned `labels` and `from_memory`"
        )


_SAMPLES = [
    Sample(id=f"{label}/{n}", label=label, picture=f"{label}/{n}", group=f"{label}/{n}")
    for label in "abcd"
    for n in range(20)
]


def _embed_pixels(examples: Sequence[Example]) -> Tensor:
    return torch.stack([example.image[:, ::8, ::8].flatten() for example in examples])


def _check_image(image: Tensor) -> None:
    has_image_shape = image.ndim == 3 and len(image) in (1, 3)
    assert has_image_shape, f"image shape must be [1 or 3, H, W], got {tuple(image.shape)}"
    assert image.dtype in (torch.uint8, torch.float32), (
        f"image dtype must be uint8 or float32, got {image.dtype}"
    )
