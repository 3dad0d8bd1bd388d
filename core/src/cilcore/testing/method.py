"""Defines the contracts of backbones, heads, losses and solvers, each tested in a `Learner`."""

import copy
from collections.abc import Mapping
from typing import ClassVar

import safetensors.torch
import torch
from torch import Tensor

from cilcore import pictures
from cilcore.engine.holdout_scores import get_solver_rows
from cilcore.engine.learner import Learner
from cilcore.engine.state_dict import collect_state_dict, restore_state_dict, serialize_tensors
from cilcore.structures import Batch
from cilcore.testing.contract import Contract, find_changed_tensors, make_task

_CPU = torch.device("cpu")


class LearnerContract(Contract):
    """Tests the properties that every model must have, whichever component is under test."""

    def train_learner(self, tasks: int, **overrides: object) -> Learner:
        """Build a learner on the CPU, and train it on small synthetic tasks.

        Args:
            tasks: The number of tasks to learn: 0, 1 (classes a and b) or 2 (then class c).
            **overrides: Passed to `make_tiny_recipe`.
        """
        learner = Learner(self.make_tiny_recipe(**overrides).method, 0, _CPU)
        for task in [make_task(a=6, b=3), make_task(c=5)][:tasks]:
            learner.learn(task)
        return learner

    def test_scores_are_finite_per_class(self) -> None:
        """Check that the scores are finite, and have one column per class."""
        scores = _compute_scores(self.train_learner(2))
        assert scores.shape == (6, 3), f"scores must have shape (6, 3), got {tuple(scores.shape)}"
        assert scores.isfinite().all(), "the scores contain NaN or infinity"

    def test_training_is_deterministic(self) -> None:
        """Check that equal seeds give equal state dicts."""
        differing = find_changed_tensors(
            _copy_state_dict(self.train_learner(2)), _copy_state_dict(self.train_learner(2))
        )
        assert not differing, f"{differing} differ: draw all random numbers from torch"

    def test_scores_are_batch_independent(self) -> None:
        """Check that an example's scores do not depend on the other examples in its batch."""
        model = (learner := self.train_learner(2)).model
        unbatched_scores = torch.cat(
            [model.scores(model.embed([example])) for example in _TEST_TASK.items]
        )
        torch.testing.assert_close(unbatched_scores, _compute_scores(learner), atol=1e-3, rtol=1e-3)

    def test_prediction_preserves_state(self) -> None:
        """Check that prediction does not modify the state dict."""
        before = _copy_state_dict(learner := self.train_learner(2))
        _compute_scores(learner)
        differing = find_changed_tensors(before, _copy_state_dict(learner))
        assert not differing, f"prediction modified {differing}"

    def test_state_dict_is_complete(self) -> None:
        """Check that a reloaded learner has the same scores, and the same state after a task."""
        learner, reloaded = self.train_learner(1), self.train_learner(0)
        reloaded.add_task(learner.model.tasks[0])
        restore_state_dict(
            reloaded.stateful_parts(),
            safetensors.torch.load(serialize_tensors(_copy_state_dict(learner))),
        )
        reloaded.memory, reloaded.learned = learner.memory, learner.learned
        hint = "store all learned state in parameters and buffers"
        assert torch.equal(_compute_scores(reloaded), _compute_scores(learner)), (
            f"the scores differ: {hint}"
        )
        for instance in (learner, reloaded):
            instance.learn(make_task(c=5))
        differing = find_changed_tensors(_copy_state_dict(learner), _copy_state_dict(reloaded))
        assert not differing, f"{differing} differ after the next task: {hint}"


class BackboneContract(LearnerContract):
    """Tests a `Backbone`: its feature dimension and freezing, and the `LearnerContract`."""

    kind = "backbone"

    def test_feature_dim_equals_width(self) -> None:
        """Check that the pooled features have shape [B, `width`]."""
        backbone = self.train_learner(2).model.backbone
        shape = tuple(
            backbone(pictures.stack([e.image for e in _TEST_TASK.items], _CPU)).pooled.shape
        )
        assert shape == (6, backbone.width), f"`width` is {backbone.width}, but `pooled` is {shape}"

    def test_frozen_backbone_is_unchanged(self) -> None:
        """Check that the backbone's parameters and buffers are constant while the head trains."""
        learner = self.train_learner(0, train={"parameters": ["head"]})
        untrained = learner.copy()
        untrained.add_task("ab")
        learner.learn(make_task(a=6, b=3))
        differing = find_changed_tensors(
            *(instance.model.backbone.state_dict() for instance in (learner, untrained))
        )
        assert not differing, f"{differing} changed with train.parameters = ['head']"


class HeadContract(LearnerContract):
    """Tests a `Head`: its growth, and the `LearnerContract`."""

    kind = "head"

    def test_grow_preserves_weights(self) -> None:
        """Check that `grow` preserves the existing values of every parameter."""
        learner = self.train_learner(1)
        head = learner.model.head
        assert head is not None
        before = {name: weight.clone() for name, weight in head.named_parameters()}
        learner.add_task("c")
        for name, weight in head.named_parameters():
            expected = before.get(name, weight)
            old_slice = weight[tuple(slice(length) for length in expected.shape)]
            assert torch.equal(old_slice, expected), f"`grow` changed existing values of {name}"


class LossContract(LearnerContract):
    """Tests a `Loss`: its value and gradient, and the `LearnerContract`."""

    kind = "loss"

    def test_loss_is_scalar_with_declared_gradients(self) -> None:
        """Check that the loss is a scalar with a nonzero gradient for each module in `reaches`."""
        learner, task = self.train_learner(0), make_task(a=4, b=4)
        learner.begin_task(task.classes)
        model, loss = learner.model, learner.trainers[0].losses[0]
        images = pictures.stack([example.image for example in task.items], _CPU).requires_grad_()
        loss.begin_task(task, model)
        batch = Batch(images, model.forms * model.labels(task.items), torch.zeros(8).bool())
        value = loss(batch, model.train()(images), model)
        assert value.shape == (), f"the loss must be a scalar, got shape {tuple(value.shape)}"
        assert value.requires_grad, "the loss has no gradient"
        value.backward()
        assert model.head
        tensors_by_module = {
            "backbone": [images, *model.backbone.parameters()],
            "head": model.head.parameters(),
        }
        for module_name in loss.reaches:
            has_gradient = any(
                t.grad is not None and t.grad.any() for t in tensors_by_module[module_name]
            )
            assert has_gradient, f"`reaches` has {module_name!r}, but its gradient is zero"


class SolverContract(LearnerContract):
    """Tests an `AnalyticSolver` as the classifier of a model without a head."""

    kind = "solver"
    _table_name = "classifier"
    _default_overrides: ClassVar[Mapping[str, object]] = {"head": None, "loss": None}

    def test_separable_classes_are_classified(self) -> None:
        """Check that well-separated classes are classified without error."""
        predictions = self.train_learner(2).classify(_TEST_TASK.items)
        assert predictions == [example.label for example in _TEST_TASK.items], (
            f"incorrect predictions: {predictions}"
        )

    def test_identical_samples_give_finite_scores(self) -> None:
        """Check that classes with zero variance give finite scores."""
        model, labels = self.train_learner(0).model, torch.arange(2).repeat(5)
        solver, features = model.classifier, torch.eye(model.backbone.width).double()[labels]
        assert solver is not None
        solver.fit(features, labels, 2)
        assert solver(features).isfinite().all(), "the scores contain NaN or infinity"

    def test_reset_clears_state(self) -> None:
        """Check that a fit after `reset` is independent of earlier fits."""
        model = self.train_learner(1).model
        assert model.classifier is not None
        features, labels = model.embed(_TEST_TASK.items).double(), torch.arange(6) // 2
        solvers = [copy.deepcopy(model.classifier), model.classifier]
        solvers[0].fit(features, labels.flip(0), 3)
        for solver in solvers:
            solver.reset()
            with torch.random.fork_rng(devices=[]):
                solver.fit(features, labels, 3)
        torch.testing.assert_close(*(solver(features) for solver in solvers))

    def test_group_scores_match_leave_one_out(self) -> None:
        """Check that leave-group-out and leave-one-out agree for groups of one sample."""
        model = self.train_learner(1).model
        solver = model.classifier
        assert solver is not None
        if "leave-group-out" not in solver.provides:
            return
        assert "leave-one-out" in solver.provides, "'leave-group-out' needs 'leave-one-out' too"
        (features, labels, groups), _ = get_solver_rows(model, solver)
        scores = solver.score_held_out_groups(features, labels, groups)
        expected = solver.left_out(features, labels).argmax(dim=1)
        assert torch.equal(scores.argmax(dim=1), expected), (
            "`score_held_out_groups` and `left_out` disagree for groups of one sample"
        )


_TEST_TASK = make_task(100, a=2, b=2, c=2)


def _compute_scores(learner: Learner) -> Tensor:
    return learner.model.scores(learner.model.embed(_TEST_TASK.items))


def _copy_state_dict(learner: Learner) -> dict[str, Tensor]:
    return {
        name: tensor.clone()
        for name, tensor in collect_state_dict(learner.stateful_parts()).items()
    }
