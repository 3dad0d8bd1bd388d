"""Third-party components run in the training loop, using only the public API."""

import copy
from typing import ClassVar

import pytest
import torch
from torch import nn

import cilcore
from cilcore import Batch, Features
from cilcore.builtin.linear import LinearHead
from cilcore.builtin.pixels import Pixels
from cilcore.builtin.square import Square
from support import (
    RecordingPlugin,
    make_pattern_task,
    make_tiny_learner,
    run_tiny_recipe,
    write_class_directories,
)


class DistillationLoss(cilcore.Loss):
    def begin_task(self, task, model):
        self.teacher = copy.deepcopy(model).requires_grad_(False)
        self.old_class_count = len(model.classes) - len(task.classes)

    def end_task(self, task, model):
        del self.teacher

    def forward(self, batch, outputs, model):
        differences = outputs.logits - self.teacher(batch.images).logits
        return differences[:, : self.old_class_count].square().sum()


class NearestToMeanBuffer(cilcore.Buffer):
    def select(self, memory, new, embed):
        exemplars = list(memory)
        for label in dict.fromkeys(example.label for example in new):
            members = [example for example in new if example.label == label]
            features = embed(members)
            exemplars.append(members[(features - features.mean(dim=0)).norm(dim=1).argmin()])
        return exemplars


class ClassMeanSolver(cilcore.AnalyticSolver):
    def __init__(self, options, width):
        super().__init__(options, width)
        self.register_buffer("means", torch.zeros(0, width, dtype=torch.float64))

    def reset(self):
        self.means = self.means[:0]

    def fit(self, features, labels, classes):
        self.means = torch.stack([features[labels == c].mean(dim=0) for c in range(classes)])

    def forward(self, features):
        return -torch.cdist(features, self.means)


class PromptedBackbone(Pixels):
    """Adds one parameter per task, which only the penalty trains."""

    def __init__(self, options, image_size):
        super().__init__(options, image_size)
        self.keys = nn.ParameterList()

    def grow(self, tasks):
        self.keys.append(torch.ones(()))

    def forward(self, images):
        return Features(super().forward(images).pooled, penalty=self.keys[-1].square())


class InvertingView(Square):
    provides = frozenset({"doubled-labels"})

    def augment(self, batch):
        images, labels = [batch.images, 1 - batch.images], [2 * batch.labels, 2 * batch.labels + 1]
        return Batch(torch.cat(images), torch.cat(labels), batch.from_memory.repeat(2))


class DoubledLabelHead(LinearHead):
    needs: ClassVar = {"doubled-labels": "view"}

    def grow(self, classes):
        super().grow(2 * classes)

    def class_scores(self, logits):
        return logits[:, ::2]


PLUGIN = RecordingPlugin(
    loss_distillation=DistillationLoss,
    buffer_nearest=NearestToMeanBuffer,
    solver_means=ClassMeanSolver,
    backbone_prompted=PromptedBackbone,
    view_inverting=InvertingView,
    head_doubled=DoubledLabelHead,
)


def train_and_reload(**overrides):
    data = write_class_directories("data", dict.fromkeys("abc", 10))
    run = run_tiny_recipe("er", data, plugins=[PLUGIN], **overrides)
    assert run.metrics["acc"] == 100
    learner = cilcore.load(run.folder / "model", plugins=[PLUGIN]).learner
    assert learner.classify(make_pattern_task(dict.fromkeys("abc", 1), 20).items) == list("abc")
    return learner


def test_custom_loss_buffer_and_solver():
    learner = train_and_reload(
        backbone={"use": "pixels"},
        loss=[{"use": "cross-entropy"}, {"use": "distillation"}],
        buffer={"use": "nearest"},
        classifier={"use": "means", "fit_on": "exemplars"},
    )
    assert [example.label for example in learner.memory] == list("abc")
    torch.testing.assert_close(
        learner.model.classifier.means.float(), learner.model.embed(learner.memory)
    )


def test_virtual_classes_and_growing_backbone_with_penalty():
    learner = train_and_reload(
        backbone={"use": "prompted"},
        view={"use": "inverting", "size": 32},
        head={"use": "doubled"},
        train={"epochs": 30, "learning_rate": 0.1},
    )
    assert len(learner.model.head.weight) == 6
    assert [abs(key.item()) < 0.5 for key in learner.model.backbone.keys] == [True, True]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"head__use": "doubled"}, "head 'doubled' needs 'doubled-labels', which view 'square'"),
        ({"align__use": "means"}, "align 'means' provides no linear map .* head 'linear'"),
    ],
)
def test_third_party_capabilities_are_checked(overrides, message):
    with pytest.raises(cilcore.RecipeError, match=message):
        make_tiny_learner("er", plugins=[PLUGIN], **overrides)


@pytest.mark.parametrize(
    ("component", "message"),
    [
        (
            {"loss_mpr": DistillationLoss},
            "'mpr' .of the package cilcore. and the plugin 'RecordingPlugin' "
            "both register the loss 'mpr'",
        ),
        ({"loss_invalid": DoubledLabelHead}, "'invalid' is not a cilcore.Loss"),
        (
            {"loss_missing": "no_such_module:Missing"},
            "the plugin 'RecordingPlugin' cannot load 'missing'",
        ),
    ],
)
def test_invalid_registration_fails_only_dependent_recipes(component, message):
    plugins = [RecordingPlugin(**component)]
    make_tiny_learner("er", plugins=plugins)
    with pytest.raises(cilcore.RecipeError, match=message):
        make_tiny_learner("er", plugins=plugins, loss__use=next(iter(component)).split("_")[1])
