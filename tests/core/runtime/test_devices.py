"""Tests that a training step keeps its data on the device, and never synchronizes with it."""

import pytest
import torch

from cilcore import Example, Task
from cilcore.engine import batch_loader
from support import make_pattern_task, make_tiny_learner, parametrize_methods

TASK = make_pattern_task({"a": 9, "b": 7})


def run_one_epoch(learner, monkeypatch, on_first_step=lambda: None):
    """Run one epoch, up to the check that reads its losses, and return its batches."""
    (trainer,), get_batch = learner.trainers, batch_loader.BatchLoader.__getitem__
    batches = []

    def record_batch(self, indices):
        if not batches:
            on_first_step()
        batches.append(get_batch(self, indices))
        return batches[-1]

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(batch_loader.BatchLoader, "__getitem__", record_batch)
    monkeypatch.setattr("cilcore.engine.trainer._compute_mean_loss", raise_interrupt)
    learner.add_task(TASK.classes)
    with pytest.raises(KeyboardInterrupt):
        trainer.train(learner.model, learner.view, TASK, learner.emit, None)
    return batches


@parametrize_methods
def test_step_reads_no_device_values(method, monkeypatch, use_shallow_gfnet):
    """Tensors on the meta device have no values, so reading one raises an error."""
    monkeypatch.setattr(batch_loader, "get_data_memory_budget", lambda _device: 2**30)
    autocast = torch.autocast
    monkeypatch.setattr(torch, "autocast", lambda _device, **options: autocast("cpu", **options))
    overrides = {"train__batch_size": 8, "train__optimizer": "sgd"}  # Fused AdamW rejects meta.
    learner = make_tiny_learner(method, device=torch.device("meta"), **overrides)
    batches = run_one_epoch(learner, monkeypatch)
    assert [batch.images.is_meta for batch in batches] == [True, True]


def test_preloaded_batches_equal_streamed(monkeypatch):
    learner, indices = make_tiny_learner("aga"), torch.tensor([15, 0, 3])
    learner.add_task(TASK.classes)
    streamed = batch_loader.BatchLoader(TASK, learner.model)[indices]
    monkeypatch.setattr(batch_loader, "get_data_memory_budget", lambda _device: 2**30)
    preloaded = batch_loader.BatchLoader(TASK, learner.model)[indices]
    assert torch.equal(preloaded.images[0], TASK.items[15].image / 255)
    assert torch.equal(preloaded.images, streamed.images)
    assert preloaded.labels.tolist() == streamed.labels.tolist() == [1, 0, 0]


@pytest.mark.parametrize(("byte_budget", "is_preloaded"), [(2 * 192, True), (2 * 192 - 1, False)])
def test_preload_budget_uses_promoted_image_size(byte_budget, is_preloaded, monkeypatch):
    """After packing, both images are 3 x 4 x 4 in float32, which is 192 bytes."""
    monkeypatch.setattr(batch_loader, "get_data_memory_budget", lambda _device: byte_budget)
    learner = make_tiny_learner("aga")
    learner.add_task(TASK.classes)
    images = [torch.zeros(3, 4, 4, dtype=torch.uint8), torch.zeros(1, 4, 4)]
    loader = batch_loader.BatchLoader(
        Task("a", [Example("", "a", image) for image in images]), learner.model
    )
    for image in images:
        image += 1  # This does not affect a preloaded copy.
    assert loader[torch.arange(2)].images.any() != is_preloaded


@parametrize_methods
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs cuda")
def test_cuda_step_never_synchronizes(method, monkeypatch):
    overrides = {"train__batch_size": 8, "train__precision": "auto"}
    learner = make_tiny_learner(method, device=torch.device("cuda"), **overrides)
    try:
        batches = run_one_epoch(
            learner, monkeypatch, lambda: torch.cuda.set_sync_debug_mode("error")
        )
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [batch.images.is_cuda for batch in batches] == [True, True]
