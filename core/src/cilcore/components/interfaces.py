"""Defines the plugin interfaces of a method's components, and the model that their hooks receive.

Shapes use B for the batch size, N for the sample count, S for the image side length, C for the
class count and d for the feature dimension (feature_dim, which components call `width`).

The loop seeds torch's global generator before it calls a component, so a component draws its
random numbers from torch and takes no seed.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal, Self

import attrs
import torch
from torch import Tensor, nn

from cilcore.components.confidence import ConfidenceEstimator
from cilcore.components.forward_config import ForwardConfig
from cilcore.components.options import ClassName, option
from cilcore.events import Emit, ignore
from cilcore.randomness import shuffled
from cilcore.structures import Batch, Example, Features, Outputs, Sample, Task

Embed = Callable[[Sequence[Example]], Tensor]
"""A function that returns the backbone's [N, d] pooled features of N examples."""


class Component(ABC):  # noqa: B024
    """The base class of every component kind."""

    @attrs.frozen(kw_only=True)
    class Options:
        """The keys of the component's table in a recipe. Declare each with `cilcore.option`."""

    provides: ClassVar[frozenset[str]] = frozenset()
    """The capabilities that it offers to other components, such as "prototypes"."""
    needs: ClassVar[Mapping[str, str]] = {}
    """For each capability that this component needs, the recipe table that must provide it."""
    state_version: ClassVar[int] = 1
    """The state dict's format version. Increment it when the meaning of the state changes."""

    def __init__(self, options: Any) -> None:
        """Store the options.

        Args:
            options: A validated instance of the class's `Options`, available as `self.options`.
        """
        super().__init__()
        self.options = options

    @classmethod
    def has_parameters(cls, options: Any) -> bool:
        """Return whether the component has trainable parameters. Called before it is built.

        Args:
            options: The `Options` with which it will be built.
        """
        return True


class Backbone(Component, nn.Module):
    """The feature extractor: maps images to features.

    A subclass sets `width` in `__init__`, and implements `forward`.
    """

    width: int
    """The feature dimension d (feature_dim): the length of each pooled feature vector."""

    def __init__(self, options: Any, image_size: int) -> None:
        """Build the network. Pretrained weights are loaded later, by `load_pretrained`.

        Args:
            options: An instance of the class's `Options`.
            image_size: The side length S of the input images.
        """
        super().__init__(options)

    def load_pretrained(self) -> Mapping[str, str | None]:
        """Load the pretrained weights, completely or not at all. Not called for a saved model.

        Returns:
            The SHA-256 of each weights file by its tag, with None for a network left untrained.
        """
        return {}

    def grow(self, tasks: int) -> None:
        """Add any task-specific parameters, before a task begins.

        Args:
            tasks: The task count, including the task that begins: 1 for the base task.
        """

    @abstractmethod
    def forward(self, images: Tensor) -> Features:
        """Compute the features of a batch.

        Args:
            images: [B, 3, S, S] in [0, 1]. The backbone applies any input normalization itself.

        Returns:
            The features, whose `pooled` is [B, d].
        """


class Head(Component, nn.Module):
    """The trainable classification layer. It also predicts, unless the recipe has a classifier.

    A subclass implements `grow` and `forward`.
    """

    def __init__(self, options: Any, width: int, aligned: bool) -> None:
        """Build a head with no classes. `grow` adds them.

        Args:
            options: An instance of the class's `Options`.
            width: The backbone's feature dimension d (feature_dim).
            aligned: Whether the loop will call `align` at the start of every task.
        """
        super().__init__(options)

    def check_classes(self, classes: int) -> None:
        """Validate a class count before the model changes. By default, any count is valid.

        Args:
            classes: The count that `grow` would receive.

        Raises:
            InputError: The head cannot learn a task that ends with this many classes.
        """

    @abstractmethod
    def grow(self, classes: int) -> None:
        """Add outputs for new classes before each task, and preserve the existing weights.

        Args:
            classes: The total class count, multiplied by `Model.forms`. It may be unchanged.
        """

    @abstractmethod
    def forward(self, features: Features) -> Outputs:
        """Compute the logits of a batch.

        Args:
            features: The backbone's output. At inference, only `pooled` [B, d] is set.

        Returns:
            The outputs that the losses receive.
        """

    def remember(self, task: Task[Example], model: "Model") -> None:
        """Update any state that later tasks need (the end-of-task hook).

        It is called after all of a task's training stages, even if none ran.

        Args:
            task: The task's examples and the replay memory that preceded it.
            model: The trained model.
        """

    def class_scores(self, logits: Tensor) -> Tensor:
        """Select the logits that predict. Override this to drop the columns of virtual classes.

        Args:
            logits: [B, columns], from `forward`.

        Returns:
            One column for each of the `classes` last passed to `grow`. By default, `logits`.
        """
        return logits

    def adapt(self, pooled: Tensor) -> Tensor:
        """Apply the head's adapter: the layers before its last linear map.

        Args:
            pooled: [B, d] backbone features.

        Returns:
            [B, d] features, which a solver with `inputs = "adapted"` fits. By default, `pooled`.
        """
        return pooled

    def align(self, linear_map: Tensor) -> None:
        """Initialize the weights from the recipe's `align` solver, before a task's training.

        A head that provides "alignment" must implement this.

        Args:
            linear_map: [C, d], from `AnalyticSolver.linear_map`.
        """
        raise NotImplementedError


class Loss(Component, nn.Module):
    """A term of the training objective. Any parameters of its own are trained with the model.

    A subclass implements `forward`. For each task the loop calls `begin_task`, `forward` at every
    step, `end_task` and finally `remember`.
    """

    @attrs.frozen(kw_only=True)
    class Options(Component.Options):
        """The options of every loss."""

        weight: float = option(1.0, "The weight of this loss in the total loss.", minimum=0)

    reaches: ClassVar[frozenset[str]] = frozenset({"backbone", "head"})
    """The modules that receive its gradient: "backbone", "head" or both."""
    needs_previous_model: ClassVar[bool] = False
    """Whether the loop sets `previous_model`, as a teacher for distillation."""
    previous_model: "Model | None"
    """A frozen snapshot of the model before the current task, from `begin_task` to `remember`.

    It is None in the base task. It has none of the task's new classes, is shared by all stages,
    and stays out of the loss's state dict.
    """

    def begin_task(self, task: Task[Example], model: "Model") -> None:
        """Prepare for a task, before this loss's stage trains.

        Args:
            task: The task's examples and the replay memory.
            model: The model, which already has the task's classes.
        """

    def end_task(self, task: Task[Example], model: "Model") -> None:
        """Finish a task, after this loss's stage has trained.

        Store what later tasks need in module buffers, which are saved, and release the rest.

        Args:
            task: The task's examples and the replay memory.
            model: The model after this stage.
        """

    def remember(self, task: Task[Example], model: "Model") -> None:
        """Update any state that later tasks need (the end-of-task hook).

        It is called after all of a task's training stages, even if this loss's stage did not run.

        Args:
            task: The task's examples and the replay memory that preceded it.
            model: The trained model.
        """

    @abstractmethod
    def forward(self, batch: Batch, outputs: Outputs, model: "Model") -> Tensor:
        """Compute the loss of one training step.

        Args:
            batch: The augmented batch.
            outputs: The model's outputs for `batch.images`.
            model: The model in training.

        Returns:
            A scalar tensor. The trainer multiplies it by `options.weight`.
        """


class Buffer(Component):
    """The replay buffer's policy: selects the exemplars that later tasks replay.

    A subclass implements `select`. To keep state between tasks, also subclass `torch.nn.Module`
    and register module buffers in `__init__`. They are saved with the model.
    """

    @attrs.frozen(kw_only=True)
    class Options(Component.Options):
        """The options of every buffer."""

        size: int = option(200, "The maximum number of exemplars, over all classes.", minimum=0)

    @abstractmethod
    def select(
        self, memory: Sequence[Example], new: Sequence[Example], embed: Embed
    ) -> Sequence[Example]:
        """Select the replay memory, after a task's training.

        Args:
            memory: The current exemplars, in the order in which the last call returned them.
            new: The task's examples. For a class whose exemplars are a fraction of its earlier
                samples, this holds the same fraction of its new ones, so all candidates of a class
                have equal weight. A buffer with state gets every example instead, and does its
                own weighting.
            embed: Returns the backbone's [N, d] features of any N examples.

        Returns:
            At most `options.size` distinct examples, from `memory` and `new`.
        """

    def subsample_class(
        self, examples: Sequence[Example], count: int, embed: Embed
    ) -> Sequence[Example]:
        """Subsample the new examples of a known class, before `select`. By default, at random.

        Args:
            examples: The task's examples of one class.
            count: The number to return.
            embed: As for `select`.

        Returns:
            `count` examples, which represent all of `examples` in `select`.
        """
        return shuffled(examples)[:count]


FitOn = Literal["task", "task+memory", "exemplars"]
"""The data that a solver is fitted on: the values of its `fit_on` option."""


def fit_on_option(default: FitOn) -> Any:
    """Declare the `fit_on` option, for a solver's `Options` that change its default.

    Args:
        default: The solver's default value.

    Returns:
        The field to assign to `fit_on`.
    """
    return option(
        default,
        "The data to fit. 'task' updates the fit with each task. 'task+memory' refits on the task "
        "and the preceding memory. 'exemplars' refits on the exemplars selected after the task.",
    )


class AnalyticSolver(Component, nn.Module):
    """Fits a classifier in closed form, as a recipe's `classifier` or `align` table.

    A subclass implements `reset`, `fit` and `forward`, and keeps its state in float64 module
    buffers. The other methods implement optional capabilities.
    """

    @attrs.frozen(kw_only=True)
    class Options(Component.Options):
        """The options of every solver."""

        fit_on: FitOn = fit_on_option("task+memory")
        inputs: Literal["backbone", "adapted"] = option(
            "backbone", "The backbone's features, or those features after the head's adapter."
        )

    variations = 0
    """The number of augmented samples per class. If positive, `fit_varied` replaces `fit`."""

    def __init__(self, options: Any, width: int) -> None:
        """Build an unfitted solver.

        Args:
            options: An instance of the class's `Options`.
            width: The backbone's feature dimension d (feature_dim).
        """
        super().__init__(options)

    @abstractmethod
    def reset(self) -> None:
        """Discard all fitted samples. The loop calls this before `fit`, unless fit_on = "task"."""

    @abstractmethod
    def fit(self, features: Tensor, labels: Tensor, classes: int) -> None:
        """Add samples to those fitted since `reset`, and solve.

        Args:
            features: [N, d], in float64.
            labels: [N] class indices, below `classes`.
            classes: The total class count C.
        """

    def fit_varied(
        self, features: Tensor, labels: Tensor, classes: int, varied: Tensor, sources: Tensor
    ) -> None:
        """Fit with augmented samples. This replaces `fit` if `variations` is positive.

        Args:
            features: [N, d], in float64.
            labels: [N] class indices, below `classes`.
            classes: The total class count C.
            varied: [M, d] features of samples that `View.vary` has augmented.
            sources: [M] indices into `features`: the source of each augmented sample.
        """
        raise NotImplementedError

    @abstractmethod
    def forward(self, features: Tensor) -> Tensor:
        """Score a batch.

        Args:
            features: [B, d], in float64, or in float32 in an exported model.

        Returns:
            [B, C] scores, in the dtype of `features`. The highest is the prediction.
        """

    def linear_map(self) -> Tensor:
        """Return the [C, d] weight matrix of the scores, for `Head.align`.

        A solver that provides "linear-map" must implement this.
        """
        raise NotImplementedError

    def left_out(self, features: Tensor, labels: Tensor) -> Tensor:
        """Compute leave-one-out scores, which calibrate confidence without a second fit.

        A solver that provides "leave-one-out" must implement this.

        Args:
            features: [N, d] features of fitted samples.
            labels: [N] class indices.

        Returns:
            [N, C] scores, each as if its sample alone had not been fitted.
        """
        raise NotImplementedError

    def score_held_out_groups(self, features: Tensor, labels: Tensor, groups: Tensor) -> Tensor:
        """Return [N, C] leave-group-out scores: each as if its group had not been fitted.

        For a solver that provides "leave-group-out" as well as "leave-one-out". Without it,
        groups are cross-validated by refitting a copy on the stored samples.

        Args:
            features: [N, d], with every member of each group.
            labels: [N] class indices.
            groups: [N] integer keys. A group may have samples of several classes.
        """
        raise NotImplementedError

    def tune_on_groups(self, features: Tensor, labels: Tensor, groups: Tensor) -> None:
        """Choose hyperparameters again, after a classifier's `fit`. By default, do nothing.

        The arguments are as for `score_held_out_groups`, and sample all the fitted classes.
        """


def _check_unique_names(names: Sequence[str]) -> None:
    if len(set(names)) < len(names):
        raise ValueError(f"lists {max(names, key=names.count)!r} more than once")


class Stream(Component):
    """Partitions the training samples into tasks. A subclass implements `tasks`."""

    @attrs.frozen(kw_only=True)
    class Options(Component.Options):
        """The options of every stream, from which the schedule is computed."""

        tasks: tuple[int, ...] = option(
            (),
            "Classes per task. Default: the data set's schedule, or half in the base task.",
            minimum=1,
        )
        class_order: tuple[ClassName, ...] = option(
            (), "The classes to learn, in order. Default: all.", check=_check_unique_names
        )
        shuffle: bool = option(False, "Shuffle the class order, using the seed.")
        refit: bool = option(False, "Use the default schedule if `tasks` does not match the data.")

    @abstractmethod
    def tasks(
        self, samples: Sequence[Sample], schedule: Sequence[Sequence[str]]
    ) -> Iterable[Task[Sample]]:
        """Build the sequence of tasks.

        Args:
            samples: The samples of the training split only.
            schedule: The class names of each task, in learning order.

        Returns:
            One task for each entry of `schedule`. No task may contain a sample of a later task's
            class, and no sample may occur twice.
        """


class Model(nn.Module, ABC):
    """The network that hooks receive: a backbone, with a head or a classifier or both.

    The engine implements it. In the shapes below, d is `backbone.width` (feature_dim) and C is
    `len(classes)`.
    """

    backbone: Backbone
    """The feature extractor."""
    head: Head | None
    """The gradient-trained head, if the recipe has one."""
    classifier: AnalyticSolver | None
    """The closed-form classifier, if the recipe has one. It then predicts instead of the head."""
    confidence: ConfidenceEstimator
    """The temperature scaling and the out-of-distribution detector."""
    tasks: list[tuple[str, ...]]
    """The names of the new classes of each task so far, including the current task."""
    forms: int
    """The number of head columns per class, for label augmentation: see `View.forms`."""
    device: torch.device
    """The device of the backbone and the head."""
    solver_device: torch.device
    """The device of the solvers: `device`, or the CPU if that has no float64."""
    solver_dtype: torch.dtype
    """The dtype of solver inputs: float64, or float32 after `in_float32`."""

    @property
    def classes(self) -> list[str]:
        """The classes seen so far, in learning order. A label is an index into this list."""
        return [name for task in self.tasks for name in task]

    @property
    @abstractmethod
    def forward_config(self) -> ForwardConfig:
        """The config of the stage that is training this model, or else the default."""

    @abstractmethod
    def check_tasks(self, tasks: Sequence[Sequence[str]]) -> None:
        """Validate future tasks, without changing the model.

        Args:
            tasks: The class names of each task still to be learned.

        Raises:
            InputError: The head or the buffer is too small for them.
        """

    @abstractmethod
    def add_task(self, classes: Sequence[str]) -> None:
        """Grow the head and the backbone by one task, and reset the calibration.

        Args:
            classes: The task's class names. Those that the model already has are not added again.

        Raises:
            InputError: The head cannot hold that many classes.
        """

    @abstractmethod
    def labels(self, examples: Sequence[Example]) -> Tensor:
        """Return the [N] class indices of `examples`, on the CPU. Each must be of a known class."""

    @abstractmethod
    def forward(self, images: Tensor, config: ForwardConfig | None = None) -> Outputs:
        """Run the training pass, divided among any ranks and micro-batches.

        Args:
            images: [B, 3, S, S] in [0, 1].
            config: Replaces `forward_config` for this call. To run a teacher in the student's
                precision, pass `model.forward_config.for_teacher()`.

        Returns:
            The head's outputs for the whole batch. The model must have a head.
        """

    @abstractmethod
    def features(self, images: Tensor, config: ForwardConfig | None = None) -> Features:
        """Run only the backbone, without splitting the batch. No other module uses bfloat16.

        Args:
            images: [B, 3, S, S] in [0, 1].
            config: Replaces `forward_config` for this call.

        Returns:
            The features, whose `pooled` is [B, d] in float32.
        """

    @abstractmethod
    def embed(
        self,
        examples: Sequence[Example],
        emit: Emit = ignore,
        work: str = "",
        vary: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        """Return the backbone's [N, d] pooled features, in float32 and without gradients.

        Args:
            examples: The N examples.
            emit: Receives `Progress` events.
            work: The description in those events.
            vary: Augments each batch of images before the backbone.
        """

    @abstractmethod
    def solver_inputs(self, solver: AnalyticSolver, pooled: Tensor) -> Tensor:
        """Convert backbone features to a solver's input.

        Args:
            solver: The solver. If its `inputs` option is "adapted", `Head.adapt` is applied.
            pooled: [B, d] features, as from `embed`.

        Returns:
            [B, d] features, in `solver_dtype` on `solver_device`.
        """

    @abstractmethod
    def scores(self, pooled: Tensor) -> Tensor:
        """Score features with the classifier if there is one, or else with the head.

        Args:
            pooled: [B, d] features, as from `embed`. They are processed in chunks.

        Returns:
            [B, C] uncalibrated scores, without gradients.
        """

    @abstractmethod
    def block_scores(self, pooled: Tensor) -> Tensor:
        """Compute [B, C] `scores` of [B, d] features in one chunk, without disabling gradients."""

    @abstractmethod
    def probabilities(self, pooled: Tensor) -> Tensor:
        """Compute class probabilities, with temperature scaling if the model is calibrated.

        Args:
            pooled: [B, d] features, as from `embed`.

        Returns:
            [B, C] probabilities, in float64 on the CPU.
        """

    @abstractmethod
    def classify(self, pooled: Tensor) -> list[str]:
        """Return the name of the highest-scoring class for each row of `pooled` [B, d]."""

    @abstractmethod
    def create_snapshot(self) -> Self:
        """Return a frozen copy in evaluation mode, without the feature cache.

        It shares the classifier, which can be large and is refitted only after training.
        """

    @abstractmethod
    def in_float32(self) -> Self:
        """Return a frozen copy on the CPU with no float64 tensor, for export."""
