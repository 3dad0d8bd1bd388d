"""Implements the incremental learning loop. Every method is a recipe that `Learner.learn` runs."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from cilcore.components.data_interfaces import View
from cilcore.components.interfaces import AnalyticSolver, Backbone, Buffer, Component, Head, Loss
from cilcore.engine.checkpoints import CheckpointManager
from cilcore.engine.epoch_record import EvaluateEpoch
from cilcore.engine.exemplars import balance_candidates, find_exemplar_requirement
from cilcore.engine.feature_extractor import FeatureExtractor
from cilcore.engine.holdout_scores import get_solver_rows
from cilcore.engine.model import Model
from cilcore.engine.trainer import Trainer
from cilcore.errors import InputError, format_truncated_list
from cilcore.events import Emit, ignore
from cilcore.randomness import sample_indices_per_class, seeded
from cilcore.recipe.schema import ComponentSpec, Method
from cilcore.structures import Example, Task


class Learner:
    """Holds a model and all the state that it needs to learn its next task.

    It receives only training data, so test labels cannot affect it. `cilcore.run` and
    `TrainedModel.learn` add data loading, calibration, evaluation and storage around it.

    `learn` raises `InputError` if the head or the buffer is too small or `train.parameters` is
    invalid, and `TrainingError` if the loss or the weights become NaN or infinite.
    """

    method: Method
    """The specification of the components and training stages."""
    seed: int
    """The seed from which each step's random numbers are derived."""
    emit: Emit
    """The callback that receives events."""
    view: View
    """The preprocessing and augmentation."""
    model: Model
    """The backbone, with its head or classifier or both."""
    aligner: AnalyticSolver | None
    """The solver that initializes the head before each task: the recipe's `align` table."""
    trainers: list[Trainer]
    """One trainer for each gradient training stage, in order."""
    buffer: Buffer | None
    """The component that selects `memory` after each task."""
    memory: Sequence[Example]
    """The replay memory: the exemplars that the next task replays."""
    learned: dict[str, set[str]]
    """The digests of all training samples so far, by class name."""
    signatures: set[bytes]
    """The perceptual hashes of those samples, for near-duplicate detection."""
    starting_weights: Mapping[str, str | None]
    """The hashes of the pretrained weights, as `Backbone.load_pretrained` returns them."""

    def __init__(
        self,
        method: Method,
        seed: int,
        device: torch.device,
        emit: Emit = ignore,
        feature_extractor: FeatureExtractor | None = None,
    ):
        """Build the components, untrained. Next, call `load_pretrained` or restore a saved state.

        Args:
            method: The recipe's `method`, which specifies the components and training stages.
            seed: The seed from which each step's random numbers are derived.
            device: The device on which the model runs.
            emit: Receives progress and epoch events.
            feature_extractor: An extractor whose feature cache is shared with other learners.
                By default, features are not cached.
        """
        self.method, self.seed, self.emit = method, seed, emit
        self.view = method.view.build()
        backbone = method.backbone.build_seeded(seed, self.view.options.size)
        head = _build_component(method.head, seed, backbone.width, method.align is not None)
        classifier = _build_component(method.classifier, seed, backbone.width)
        forms, requirement = self.view.forms(self.view.options), find_exemplar_requirement(method)
        self.model = Model(
            backbone, head, classifier, device, forms, requirement, feature_extractor
        )
        self.aligner = _build_component(method.align, seed, backbone.width)
        if self.aligner:
            self.aligner.to(self.model.solver_device)
        self.trainers = [
            Trainer(stage, number, seed, device) for number, stage in enumerate(method.stages, 1)
        ]
        self.buffer = _build_component(method.buffer, seed)
        self.memory = ()
        self.learned = {}
        self.signatures = set()
        self.starting_weights = {}

    def load_pretrained(self) -> None:
        """Load the backbone's pretrained weights, and record their hashes in `starting_weights`."""
        self.starting_weights = self.model.backbone.load_pretrained()

    def learn(
        self,
        task: Task[Example],
        checkpoints: CheckpointManager | None = None,
        evaluate_epoch: EvaluateEpoch | None = None,
    ) -> None:
        """Learn one task, from its training examples and the replay memory.

        Args:
            task: The classes and examples. `Learner.memory` replaces `task.memory`.
            checkpoints: Saves finished epochs, and resumes an interrupted task.
            evaluate_epoch: Returns per-task accuracies to record after each epoch.
        """
        model, task = self.model, attrs.evolve(task, memory=self.memory)
        self.begin_task(task.classes)

        if self.aligner and model.head:
            with self._seed_step("align"):
                self._fit_solver(self.aligner, task)
                model.head.align(self.aligner.linear_map())

        for trainer in self.trainers:
            if trainer.stage.trains_in_task(len(model.tasks)):
                trainer.train(model, self.view, task, self.emit, checkpoints, evaluate_epoch)

        with self._seed_step("remember"):
            self._end_training(task)

        if self.buffer:
            with self._seed_step("buffer"):
                self.memory = self._select_exemplars(self.buffer, task)

        if model.classifier:
            with self._seed_step("classifier"):
                self._fit_classifier(model.classifier, task)

        self._record_hashes(task.items)

    def begin_task(self, classes: Sequence[str]) -> None:
        """Set `Loss.previous_model` for the losses that need it, then call `add_task`.

        Args:
            classes: The class names of the next task.
        """
        task_number = len(self.model.tasks) + 1
        losses = (
            loss for t in self.trainers if t.stage.trains_in_task(task_number) for loss in t.losses
        )
        is_needed = task_number > 1 and any(loss.needs_previous_model for loss in losses)
        self._set_previous_model(self.model.create_snapshot() if is_needed else None)
        self.add_task(classes)

    def add_task(self, classes: Sequence[str]) -> None:
        """Grow the model for its next task, with seeded initialization and no training.

        Args:
            classes: The task's class names. Those that the model already has are not added again.

        Raises:
            InputError: The head cannot hold that many classes.
        """
        with seeded(self.seed, "grow", len(self.model.tasks) + 1):
            self.model.add_task(classes)

    def copy(self, emit: Emit | None = None) -> "Learner":
        """Return an independent deep copy. The immutable method and exemplars are shared.

        Args:
            emit: The copy's event callback. By default, this learner's.
        """
        shared_objects = {id(value): value for value in (self.method, *self.memory)}
        return copy.deepcopy(self, {**shared_objects, id(self.emit): emit or self.emit})

    def classify(self, examples: Sequence[Example], work: str = "features") -> list[str]:
        """Predict the class of each example, among the classes learned so far.

        Args:
            examples: The preprocessed examples. Their labels are ignored.
            work: The description in `Progress` events.

        Returns:
            The highest-scoring class name for each example.
        """
        return self.model.classify(self._embed_examples(examples, work)) if examples else []

    def stateful_parts(self) -> dict[str, Any]:
        """Return the modules to save, keyed by their state-dict prefix in a saved model.

        Each has a `state_version`. The buffer is included only if it has a state dict.
        """
        model = self.model
        network_modules = {"backbone": model.backbone, "head": model.head, "align": self.aligner}
        losses = {
            f"stage{trainer.number}-loss{loss_number}": loss
            for trainer in self.trainers
            for loss_number, loss in enumerate(trainer.losses, 1)
        }
        modules = {
            **network_modules,
            **losses,
            "buffer": self.buffer if _has_state(self.buffer) else None,
            "classifier": model.classifier,
            "confidence": model.confidence,
        }
        return {name: module for name, module in modules.items() if module is not None}

    def trained_parts(self) -> dict[str, nn.Module]:
        """Return the `stateful_parts` that gradient training changes: backbone, head and losses."""
        modules = self.stateful_parts().items()
        return {
            name: module for name, module in modules if isinstance(module, Backbone | Head | Loss)
        }

    def _end_training(self, task: Task[Example]) -> None:
        """Call the `remember` hooks, and release the previous model."""
        for component in (self.model.head, *(loss for t in self.trainers for loss in t.losses)):
            if component is not None:
                component.remember(task, self.model)
        self._set_previous_model(None)

    def _set_previous_model(self, snapshot: Model | None) -> None:
        for loss in (loss for trainer in self.trainers for loss in trainer.losses):
            if loss.needs_previous_model:
                # nn.Module.__setattr__ would register it as a submodule, to be trained and saved.
                vars(loss)["previous_model"] = snapshot

    def _select_exemplars(self, buffer: Buffer, task: Task[Example]) -> Sequence[Example]:
        candidates = task.items
        if not _has_state(buffer):
            seen_counts = {label: len(digests) for label, digests in self.learned.items()}
            candidates = balance_candidates(
                buffer, task.memory, task.items, seen_counts, self._embed_examples
            )
        exemplars = buffer.select(task.memory, candidates, self._embed_examples)
        return tuple(attrs.evolve(e, image=e.image.clone()) for e in exemplars)

    def _record_hashes(self, examples: Sequence[Example]) -> None:
        self.learned = group_digests_by_class(examples, self.learned)
        self.signatures.update(value for example in examples for value in example.signatures)

    @torch.no_grad()
    def _fit_classifier(self, classifier: AnalyticSolver, task: Task[Example]) -> None:
        model, examples = self.model, self._get_fit_examples(classifier, task)
        is_refitted, labels = classifier.options.fit_on != "task", {e.label for e in examples}
        missing_classes = [name for name in model.classes if name not in labels]
        if is_refitted and missing_classes:
            raise InputError(
                f"{self.method.classifier} with fit_on = {classifier.options.fit_on!r} would give "
                f"recall 0 for {format_truncated_list(missing_classes)}, as the buffer has no "
                "exemplar of them. Train with a larger buffer.size, or a buffer that keeps every "
                "class"
            )
        model.confidence.update_rows(
            *self._fit_solver(classifier, task), examples, discard_previous=is_refitted
        )
        rows, is_complete = get_solver_rows(model, classifier)
        classifier.tune_on_groups(*rows.select(is_complete))

    def _get_fit_examples(self, solver: AnalyticSolver, task: Task[Example]) -> Sequence[Example]:
        return {
            "task": task.items,
            "task+memory": [*task.items, *task.memory],
            "exemplars": self.memory,
        }[solver.options.fit_on]

    @torch.no_grad()
    def _fit_solver(self, solver: AnalyticSolver, task: Task[Example]) -> tuple[Tensor, Tensor]:
        """Fit `solver` to its `fit_on` data, and return the [N, d] features and [N] labels."""
        examples = self._get_fit_examples(solver, task)
        if solver.options.fit_on != "task":
            solver.reset()
        model = self.model
        pooled, labels = self._embed_examples(examples), model.labels(examples)
        features = model.solver_inputs(solver, pooled)
        fit_arguments = (features, labels.to(features.device), len(model.classes))
        if solver.variations and examples:
            source_indices = sample_indices_per_class(labels, solver.variations)
            source_examples = [examples[index] for index in source_indices.tolist()]
            description = f"task {len(model.tasks)}: variations"
            augmented_features = model.solver_inputs(
                solver, model.embed(source_examples, self.emit, description, self.view.vary)
            )
            solver.fit_varied(
                *fit_arguments, augmented_features, source_indices.to(features.device)
            )
        else:
            solver.fit(*fit_arguments)
        return pooled, labels

    def _embed_examples(self, examples: Sequence[Example], description: str = "features") -> Tensor:
        return self.model.embed(examples, self.emit, f"task {len(self.model.tasks)}: {description}")

    def _seed_step(self, purpose: str) -> AbstractContextManager[None]:
        return seeded(self.seed, purpose, len(self.model.tasks))


def group_digests_by_class(
    examples: Iterable[Example], earlier: Mapping[str, set[str]] | None = None
) -> dict[str, set[str]]:
    """Return the digests of `examples` by class name, merged with a copy of any `earlier` ones."""
    digests = {label: set(values) for label, values in (earlier or {}).items()}
    for example in examples:
        digests.setdefault(example.label, set()).add(example.digest or example.id)
    return digests


def _has_state(buffer: Buffer | None) -> bool:
    return isinstance(buffer, nn.Module) and bool(buffer.state_dict())


def _build_component[C: Component](
    spec: ComponentSpec[C] | None, seed: int, *arguments: object
) -> C | None:
    return spec.build_seeded(seed, *arguments) if spec else None
