import math
from collections import Counter

import attrs
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import cilcore
from cilcore import Example
from cilcore.builtin.random_buffer import RandomBuffer
from cilcore.builtin.square import Square
from support import (
    TINY_RESNET,
    RecordingPlugin,
    are_tensors_equal,
    copy_state_dict,
    make_pattern_task,
    make_tiny_learner,
    parametrize_methods,
)


@parametrize_methods
def test_two_class_training_updates_backbone(method):
    learner = make_tiny_learner(method)
    before = [parameter.clone() for parameter in learner.model.backbone.parameters()]
    learner.learn(make_pattern_task({"a": 150, "b": 150}))
    after = learner.model.backbone.parameters()
    assert max((new - old).abs().max() for new, old in zip(after, before, strict=True)) > 1e-5


def test_training_matches_reference_sgd():
    losses = [{"use": "cross-entropy", "weight": 0.5}, {"use": "cross-entropy", "weight": 1.5}]
    settings = {"backbone": {"use": "pixels"}, "view__flip": "none", "loss": losses}
    learner, untrained = (
        make_tiny_learner("er", train__epochs=3, train__clip_norm=0, **settings) for _ in range(2)
    )
    task = make_pattern_task({"a": 4, "b": 3})
    untrained.add_task(task.classes)
    learner.learn(task)

    features = F.pad(untrained.model.embed(task.items), (0, 1), value=1)
    head, targets = untrained.model.head, F.one_hot(untrained.model.labels(task.items))
    weights, velocity = torch.cat([head.weight, head.bias[:, None]], dim=1).detach(), 0
    for step in range(3):
        gradient = 2 * ((features @ weights.T).softmax(dim=1) - targets).T @ features / 7
        velocity = 0.9 * velocity + gradient
        weights = weights - 0.01 * (1 + math.cos(math.pi * step / 3)) / 2 * velocity
    torch.testing.assert_close(learner.model.head.weight, weights[:, :-1])


@parametrize_methods
@pytest.mark.parametrize("buffer_size", [0, 5, 200])
def test_epoch_visits_samples_once_and_flags_exemplars(method, buffer_size):
    visit_counts = Counter()

    class RecordingView(Square):
        def augment(self, batch):
            for image, label, is_exemplar in zip(
                batch.images, batch.labels, batch.from_memory, strict=True
            ):
                visit_counts[image.numpy().tobytes(), int(label), bool(is_exemplar)] += 1
            return batch

    settings = {"view": {"use": "recording", "size": 32}, "train__tasks": "all", "classifier": None}
    settings |= {"buffer__size": buffer_size, "train__epochs": 2, "train__batch_size": 8}
    learner = make_tiny_learner(
        method, plugins=[RecordingPlugin(view_recording=RecordingView)], **settings
    )
    learner.learn(make_pattern_task({"a": 6, "b": 6}))
    visit_counts.clear()
    learner.learn(make_pattern_task({"c": 11}))
    assert set(visit_counts.values()) == {2}
    assert sorted(label for _, label, is_exemplar in visit_counts if not is_exemplar) == [2] * 11
    assert (
        sum(is_exemplar and label < 2 for _, label, is_exemplar in visit_counts)
        == min(buffer_size, 12)
        == len(visit_counts) - 11
    )


@parametrize_methods
@pytest.mark.parametrize("sample_count", [49, 5, 1])
def test_batch_norm_handles_remainder_batches(method, sample_count):
    settings = {"backbone": TINY_RESNET, "buffer": None, "train__tasks": "all", "classifier": None}
    learner = make_tiny_learner(method, train__batch_size=48, **settings)
    learner.learn(make_pattern_task({"a": 2, "b": 2}))
    before, task = copy_state_dict(learner.model.head), make_pattern_task({"c": sample_count})
    learner.learn(task)
    assert not are_tensors_equal(before, copy_state_dict(learner.model.head))
    assert len(learner.classify(task.items)) == sample_count


@parametrize_methods
def test_frozen_backbone_preserves_statistics(method):
    learner = make_tiny_learner(method, backbone=TINY_RESNET, train__parameters=["head"])
    model = learner.model
    before, features = (
        copy_state_dict(model.backbone),
        model.embed(make_pattern_task({"x": 4}).items),
    )
    learner.learn(make_pattern_task({"a": 9, "b": 9}))
    assert are_tensors_equal(before, copy_state_dict(model.backbone))
    assert torch.equal(features, model.embed(make_pattern_task({"x": 4}).items))


def test_small_images_fall_back_to_float32():
    states = []
    for precision in ("bfloat16", "float32"):
        learner = make_tiny_learner("er", train__precision=precision)
        small_examples = [
            attrs.evolve(e, image=e.image[:, ::2, ::2])
            for e in make_pattern_task({"a": 4, "b": 4}).items
        ]
        learner.learn(cilcore.Task("ab", small_examples))
        states.append(copy_state_dict(learner.model))
    assert are_tensors_equal(*states)


def test_stages_select_parameters_and_tasks():
    stages = [{"tasks": "base"}, {"tasks": "later", "parameters": ["head.adapter"]}]
    learner = make_tiny_learner("aga", train__stages=stages)
    learner.learn(make_pattern_task({"a": 50, "b": 50}))
    backbone, adapter = (
        copy_state_dict(learner.model.backbone),
        copy_state_dict(learner.model.head.adapter),
    )
    learner.learn(make_pattern_task({"c": 50}))
    assert are_tensors_equal(backbone, copy_state_dict(learner.model.backbone))
    assert not are_tensors_equal(adapter, copy_state_dict(learner.model.head.adapter))
    assert all(parameter.requires_grad for parameter in learner.model.parameters())


def test_unknown_parameter_name_gets_suggestion():
    learner = make_tiny_learner("aga", train__parameters=["head.adaptor"])
    with pytest.raises(cilcore.InputError, match=r"did you mean 'head\.adapter'"):
        learner.learn(make_pattern_task({"a": 2, "b": 2}))


def count_exemplars(size, *tasks):
    buffer, memory = RandomBuffer(RandomBuffer.Options(size=size)), []
    for task in tasks:
        new = [Example(f"{label}{n}", label, None) for label in task for n in range(task[label])]
        memory = buffer.select(memory, new, embed=None)
    assert len({example.id for example in memory}) == len(memory)
    return Counter(example.label for example in memory)


def test_random_buffer_reallocates_unused_class_quota():
    assert count_exemplars(200, {"a": 500, "b": 3, "c": 1}) == {"a": 196, "b": 3, "c": 1}
    assert count_exemplars(200, {"a": 500}, {"b": 3}, {"c": 1}) == {"a": 196, "b": 3, "c": 1}


@given(st.integers(0, 60), st.lists(st.integers(1, 40), min_size=1, max_size=6))
def test_random_buffer_is_full_and_balanced(size, counts):
    sizes = dict(zip("abcdef", counts, strict=False))
    exemplar_counts = count_exemplars(size, *({label: count} for label, count in sizes.items()))
    assert exemplar_counts.total() == min(size, sum(counts))
    max_count = max(exemplar_counts.values(), default=0)
    assert all(
        exemplar_counts[label] >= min(count, max_count - 1) for label, count in sizes.items()
    )
