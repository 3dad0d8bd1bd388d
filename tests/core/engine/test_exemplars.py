"""Buffer sizes, the weighting of known classes, and buffer state."""

import pytest
import torch

import cilcore
import cilcore.testing
from cilcore.events import EpochFinished, TaskFinished
from cilcore_scaffold.kinds.buffer import TemplateComponent
from support import (
    RecordingPlugin,
    generate_pattern,
    make_pattern_task,
    make_tiny_learner,
    run_tiny_recipe,
    write_class_directories,
)


class Reservoir(cilcore.Buffer, torch.nn.Module):
    def __init__(self, options):
        super().__init__(options)
        self.register_buffer("sample_count", torch.zeros((), dtype=torch.long))

    def select(self, memory, new, embed):
        slots = list(memory)
        for example in new:
            self.sample_count += 1
            if len(slots) < self.options.size:
                slots.append(example)
            elif (index := int(torch.randint(int(self.sample_count), ()))) < len(slots):
                slots[index] = example
        return slots


class UnsavedReservoir(cilcore.Buffer):
    sample_count = 0
    select = Reservoir.select


class FirstExamples(cilcore.Buffer):
    def select(self, memory, new, embed):
        return [*memory, *new][: self.options.size]


class Interrupt:
    @cilcore.hookimpl
    def cilcore_event(self, event):
        if isinstance(event, TaskFinished):
            raise KeyboardInterrupt


PLUGIN = RecordingPlugin(
    buffer_reservoir=Reservoir, buffer_first=FirstExamples, buffer_nearest=TemplateComponent
)
FROZEN = {"backbone": {"use": "pixels"}, "head": None, "loss": None}


def get_overrides(buffer, size, fit_on):
    classifier = {"use": "nearest-mean", "fit_on": fit_on}
    return {**FROZEN, "buffer": {"use": buffer, "size": size}, "classifier": classifier}


@pytest.mark.parametrize("buffer", ["random", "herding", "nearest"])
@pytest.mark.parametrize(("task_count", "task_size"), [(1, 200), (50, 4)])
def test_known_class_exemplars_stay_proportional(buffer, task_count, task_size):
    learner = make_tiny_learner("er", plugins=[PLUGIN], **get_overrides(buffer, 30, "task"))
    learner.learn(make_pattern_task({"a": 200}))
    earlier_ids = {example.id for example in learner.memory}
    for index in range(task_count):
        learner.learn(make_pattern_task({"a": task_size}, first=200 + index * task_size))
    assert len(learner.memory) == 30
    # Half of the samples are earlier ones. The scaffold's buffer prefers those by its own rule.
    kept_count = sum(example.id in earlier_ids for example in learner.memory)
    assert 9 <= kept_count <= (29 if buffer == "nearest" else 21)


def test_underfull_buffer_keeps_all_samples():
    learner = make_tiny_learner("er", **get_overrides("random", 100, "task"))
    learner.learn(make_pattern_task({"a": 5}))
    learner.learn(make_pattern_task({"a": 40}, first=5))
    assert len(learner.memory) == 45


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (get_overrides("random", 2, "exemplars"), "at least 5, got 2: classifier 'nearest-mean'"),
        (get_overrides("herding", 2, "task+memory"), "at least 4, got 2"),
        (get_overrides("random", 0, "task+memory"), "at least 4, got 0"),
        ({"backbone": {"use": "pixels"}, "buffer__size": 3}, "at least 4, got 3: head 'linear'"),
    ],
)
def test_run_rejects_small_buffer_before_training(overrides, message):
    data, observer = write_class_directories("data", dict.fromkeys("abcde", 5)), RecordingPlugin()
    with pytest.raises(cilcore.InputError, match=f"buffer.size must be {message}"):
        run_tiny_recipe("er", data, stream__tasks=[3, 1, 1], plugins=[observer], **overrides)
    assert not any(isinstance(event, EpochFinished | TaskFinished) for event in observer.events)


def test_learn_rejects_class_beyond_buffer_size():
    data = write_class_directories("data", dict.fromkeys("abc", 5))
    run = run_tiny_recipe("er", data, **get_overrides("random", 3, "exemplars"))
    assert run.metrics["acc"] == 100
    model = cilcore.load(run.folder / "model")
    with pytest.raises(cilcore.InputError, match=r"buffer\.size must be at least 4, got 3"):
        model.learn({"d": [generate_pattern("d", 0)]}, dry_run=True)


def test_missing_class_exemplars_raise():
    learner = make_tiny_learner("er", plugins=[PLUGIN], **get_overrides("first", 4, "exemplars"))
    with pytest.raises(cilcore.InputError, match="recall 0 for b"):
        learner.learn(make_pattern_task({"a": 4, "b": 4}))


def test_buffer_state_survives_resume_load_and_copy():
    data = write_class_directories("data", dict.fromkeys("abc", 10))
    overrides = {**get_overrides("reservoir", 6, "task"), "data.test": False}
    arguments = {"data": data, "overrides": overrides, "device": "cpu"}
    with pytest.raises(KeyboardInterrupt):
        cilcore.run("baselines/er", out="run", plugins=[PLUGIN, Interrupt()], **arguments)
    run = cilcore.run("baselines/er", out="run", resume=True, plugins=[PLUGIN], **arguments)
    model = cilcore.load(run.folder / "model", plugins=[PLUGIN])
    before = model.learner
    model.learn({"a": [generate_pattern("a", index) for index in range(10, 17)]})
    assert (before.buffer.sample_count, model.learner.buffer.sample_count) == (30, 37)


def test_stateless_buffer_is_not_saved():
    assert "buffer" not in make_tiny_learner("er").stateful_parts()


class TestReservoirContract(cilcore.testing.BufferContract):
    component = Reservoir


def test_buffer_contract_detects_unsaved_state():
    class Contract(cilcore.testing.BufferContract):
        component = UnsavedReservoir

    with pytest.raises(AssertionError, match="exemplars differ after reloading"):
        Contract().test_state_survives_save_and_load()
