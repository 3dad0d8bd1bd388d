"""Tests the model snapshot that the Learner passes to distillation losses."""

import copy
import runpy

import pytest
import torch
import torch.nn.functional as F

import cilcore
from cilcore.builtin.square import Square
from cilcore.events import EpochFinished
from support import (
    REPOSITORY,
    RecordingPlugin,
    are_tensors_equal,
    copy_state_dict,
    make_pattern_task,
    make_tiny_learner,
    read_saved_tensors,
    write_class_directories,
)

Lwf = runpy.run_path(str(REPOSITORY / "examples/cilcore-lwf/src/cilcore_lwf/loss.py"))["Lwf"]
PIXELS = {"use": "pixels", "side": 2}


class InterruptSecondStage:
    @cilcore.hookimpl
    def cilcore_event(self, event):
        if isinstance(event, EpochFinished) and (event.task, event.stage) == (2, 2):
            raise KeyboardInterrupt


@pytest.mark.parametrize("loss", ["icarl", "lucir", "dgr", "lwf"])
def test_two_stage_distillation_resumes_exactly(loss):
    overrides = {
        "backbone": PIXELS,
        "view.size": 32,
        "head.use": "cosine",
        "loss.use": loss,
        "train": {"epochs": 2, "stages": [{"learning_rate": 0.1}, {"learning_rate": 0.05}]},
        "stream.tasks": [2, 1],
        "calibrate": False,
    }
    data, plugin = (
        write_class_directories("data", dict.fromkeys("abc", 6)),
        RecordingPlugin(loss_lwf=Lwf),
    )
    arguments = {"data": data, "overrides": overrides, "device": "cpu"}
    cilcore.run("baselines/er", out="uninterrupted", plugins=[plugin], **arguments)
    with pytest.raises(KeyboardInterrupt):
        cilcore.run(
            "baselines/er", out="run", plugins=[plugin, InterruptSecondStage()], **arguments
        )
    cilcore.run("baselines/er", out="run", resume=True, plugins=[plugin], **arguments)
    assert are_tensors_equal(read_saved_tensors("uninterrupted"), read_saved_tensors("run"))


def test_snapshot_precedes_growth_and_alignment():
    teachers = []

    class RecordingLoss(Lwf):
        def begin_task(self, task, model):
            teachers.append(self.previous_model)
            assert not self.state_dict()

    plugins, stages = (
        [RecordingPlugin(loss_recording=RecordingLoss)],
        [{"epochs": 1}, {"epochs": 1}],
    )
    settings = {"backbone": PIXELS, "loss__use": "recording", "train__stages": stages}
    learner = make_tiny_learner("aga", plugins=plugins, **settings)
    learner.learn(make_pattern_task({"a": 3, "b": 3}))
    expected = copy_state_dict(learner.model)
    learner.learn(make_pattern_task({"c": 3}))
    assert teachers == [None, None, teachers[2], teachers[2]]
    assert are_tensors_equal(copy_state_dict(teachers[2]), expected)
    assert not any(parameter.requires_grad for parameter in teachers[2].parameters())
    assert learner.trainers[0].losses[0].previous_model is None


def test_loss_can_assign_previous_model():
    class CopyingLoss(cilcore.Loss):
        def begin_task(self, task, model):
            self.previous_model = copy.deepcopy(model).requires_grad_(False)

        def forward(self, batch, outputs, model):
            return F.mse_loss(outputs.logits, 1 + self.previous_model(batch.images).logits)

    plugins = [RecordingPlugin(loss_copying=CopyingLoss)]
    learner = make_tiny_learner("er", plugins=plugins, backbone=PIXELS, loss__use="copying")
    learner.learn(make_pattern_task({"a": 3, "b": 3}))
    assert learner.trainers[0].losses[0].previous_model.classes == ["a", "b"]


def test_lwf_distills_virtual_class_columns():
    class TwoForms(Square):
        @classmethod
        def forms(cls, options):
            return 2

    plugins, view = [RecordingPlugin(loss_lwf=Lwf, view_two=TwoForms)], {"use": "two", "size": 32}
    learner = make_tiny_learner("er", plugins=plugins, backbone=PIXELS, view=view, loss__use="lwf")
    learner.learn(make_pattern_task({"a": 3, "b": 3}))
    model, images, labels = learner.model, torch.rand(4, 3, 32, 32), torch.full((4,), 4)
    targets = (model(images).logits / 2).softmax(dim=1)
    learner.begin_task("c")
    outputs, batch = model(images), cilcore.Batch(images, labels, torch.zeros(4).bool())
    distillation_loss = (
        -(targets * (outputs.logits[:, :4] / 2).log_softmax(dim=1)).sum(dim=1).mean()
    )
    expected = F.cross_entropy(outputs.logits, labels) + distillation_loss
    torch.testing.assert_close(learner.trainers[0].losses[0](batch, outputs, model), expected)
