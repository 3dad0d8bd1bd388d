"""Runs one gradient training stage of a recipe on one task."""

import inspect
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from cilcore.components.data_interfaces import View
from cilcore.components.forward_config import ForwardConfig
from cilcore.components.interfaces import Loss
from cilcore.engine.batch_loader import BatchLoader
from cilcore.engine.checkpoints import CheckpointManager
from cilcore.engine.epoch_record import EpochRecord, EvaluateEpoch
from cilcore.engine.model import Model
from cilcore.errors import InputError, TrainingError, format_suggestion
from cilcore.events import Emit, EpochFinished, Progress
from cilcore.randomness import seeded
from cilcore.recipe.schema import Stage, TrainOptions
from cilcore.runtime import allocator, distributed
from cilcore.runtime.devices import has_fast_bfloat16
from cilcore.structures import Batch, Example, Task


class Objective(nn.Module):
    """The training objective: the weighted sum of the losses, plus any backbone penalty."""

    def __init__(self, model: Model, losses: Sequence[Loss]) -> None:
        super().__init__()
        self.model, self.losses = model, nn.ModuleList(losses)

    def forward(self, batch: Batch) -> Tensor:
        """Return the scalar objective for `batch`."""
        outputs = self.model(batch.images)
        losses = cast(Sequence[Loss], self.losses)
        terms = [loss.options.weight * loss(batch, outputs, self.model) for loss in losses]
        if outputs.features.penalty is not None:
            terms.append(outputs.features.penalty)
        return torch.stack(terms).sum()


class Trainer:
    """Runs one training stage, and owns its losses across tasks."""

    def __init__(self, stage: Stage, number: int, seed: int, device: torch.device) -> None:
        self.stage, self.number, self.seed = stage, number, seed
        self.losses = [spec.build_seeded(seed).to(device) for spec in stage.losses]
        precision = stage.options.precision
        use_bfloat16 = has_fast_bfloat16(device) if precision == "auto" else precision != "float32"
        self.forward_config = ForwardConfig(
            mixed_precision=use_bfloat16,
            micro_batch_size=stage.options.micro_batch,
            use_compile=stage.options.compile,
        )

    def train(
        self,
        model: Model,
        view: View,
        task: Task[Example],
        emit: Emit,
        checkpoints: CheckpointManager | None,
        evaluate_epoch: EvaluateEpoch | None = None,
    ) -> None:
        """Minimize the losses. Each epoch visits every example of the task and the memory once.

        Args:
            model: The model, already grown for `task`.
            view: Augments each batch.
            task: The training examples and the replay memory.
            emit: Receives `Progress` and `EpochFinished` events.
            checkpoints: Saves finished epochs, and restores those of an interrupted run.
            evaluate_epoch: Returns per-task accuracies to record after each epoch.

        Raises:
            InputError: `train.parameters` names an unknown module, or nothing trainable.
            TrainingError: The loss or the weights became NaN or infinite.
        """
        if checkpoints and checkpoints.is_stage_finished(self.number):
            return
        options, task_number = self.stage.options, len(model.tasks)
        batches = BatchLoader(task, model)
        steps_per_epoch = math.ceil(len(batches) / options.batch_size)
        total_steps = options.epochs * steps_per_epoch
        stage_suffix = f", stage {self.number}" if self.number > 1 else ""
        description = f"task {task_number}: training{stage_suffix}"

        with seeded(self.seed, "begin", task_number, self.number):
            for loss in self.losses:
                loss.begin_task(task, model)
        with (
            allocator.retain_freed_memory(),
            self._enable_training(model, len(batches) // steps_per_epoch) as parameters,
            model.use_forward_config(self.forward_config),
        ):
            objective = _wrap_in_ddp(Objective(model, self.losses))
            optimizer = _create_optimizer(options, parameters)
            first_epoch = checkpoints.restore(self.number, optimizer) if checkpoints else 0
            for epoch in range(first_epoch, options.epochs):
                step_losses: list[Tensor] = []
                with seeded(self.seed, "train", task_number, self.number, epoch):
                    # Near-equal batch sizes avoid both dropped samples and a tiny final batch.
                    for indices in torch.randperm(len(batches)).tensor_split(steps_per_epoch):
                        step = epoch * steps_per_epoch + len(step_losses)
                        emit(Progress(description, step, total_steps))
                        learning_rate = compute_learning_rate(options, step / total_steps)
                        optimizer.param_groups[0]["lr"] = learning_rate
                        batch = view.augment(batches[indices])
                        step_losses.append(self._run_step(objective, batch, optimizer))
                # Each rank's BatchNorm statistics come from a different shard.
                distributed.broadcast_tensors(model.backbone.buffers())
                mean_loss = _compute_mean_loss(
                    step_losses, parameters, f"{description}, epoch {epoch + 1}"
                )
                accuracies = evaluate_epoch() if evaluate_epoch else None
                record = EpochRecord(task_number, self.number, epoch + 1, mean_loss, accuracies)
                if checkpoints:
                    checkpoints.save(record, optimizer, record.epoch == options.epochs)
                emit(EpochFinished(task_number, self.number, epoch + 1, mean_loss))
            emit(Progress(description, total_steps, total_steps))
        with seeded(self.seed, "end", task_number, self.number):
            for spec, loss in zip(self.stage.losses, self.losses, strict=True):
                loss.end_task(task, model)
                if not _are_all_finite(model.parameters()):
                    raise TrainingError(
                        f"{description}: {spec} left NaN or infinite weights in end_task."
                    )

    def _run_step(
        self, objective: nn.Module, batch: Batch, optimizer: torch.optim.Optimizer
    ) -> Tensor:
        loss: Tensor = objective(batch)
        torch.autograd.backward(loss)
        if max_norm := self.stage.options.clip_norm:
            nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], max_norm)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    @contextmanager
    def _enable_training(self, model: Model, min_batch_size: int) -> Iterator[list[nn.Parameter]]:
        """Freeze all but the stage's parameters within the context, and yield those."""
        options = self.stage.options
        selected = _select_parameters(model, options.parameters)
        frozen = {p for p in model.parameters() if p.requires_grad} - set(selected)
        try:
            for parameter in frozen:
                parameter.requires_grad_(False)
            model.train()
            for module in model.modules():
                requires_grad = [parameter.requires_grad for parameter in module.parameters()]
                is_frozen = requires_grad and not any(requires_grad)
                # One sample has no variance, so BatchNorm must use its running statistics.
                is_batch_norm = isinstance(module, nn.modules.batchnorm._BatchNorm)
                if is_frozen or (is_batch_norm and min_batch_size < 2):
                    module.eval()
            loss_parameters = (p for loss in self.losses for p in loss.parameters())
            yield selected + [p for p in loss_parameters if p.requires_grad]
        finally:
            model.eval()
            for parameter in frozen:
                parameter.requires_grad_(True)


def compute_learning_rate(options: TrainOptions, progress: float) -> float:
    """Return the learning rate at `progress`, the finished fraction of a stage's steps."""
    factor = (1 + math.cos(math.pi * progress)) / 2 if options.schedule == "cosine" else 1
    return options.learning_rate * factor


def _wrap_in_ddp(objective: Objective) -> nn.Module:
    if distributed.get_process_group().size == 1:
        return objective
    # The ranks start identical, and a solver's buffers are too large to broadcast at every step.
    # Recent versions of torch deprecate `broadcast_buffers`; torch 2.11 lacks its replacement.
    has_replacement = (
        "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    )
    no_sync: dict[str, Any] = {
        "forward_sync_buffers" if has_replacement else "broadcast_buffers": False
    }
    return DistributedDataParallel(
        objective, init_sync=False, find_unused_parameters=True, **no_sync
    )


def _select_parameters(model: Model, prefixes: Sequence[str]) -> list[nn.Parameter]:
    names = [name for name, _ in (*model.named_modules(), *model.named_parameters()) if name]
    for prefix in prefixes:
        if prefix not in names:
            raise InputError(
                f"train.parameters: the model has no module or parameter {prefix!r}; "
                f"{format_suggestion(prefix, names)}"
            )
    dotted_prefixes = tuple(f"{prefix}." for prefix in prefixes)
    named_parameters = model.named_parameters()
    selected = [
        p
        for name, p in named_parameters
        if p.requires_grad and f"{name}.".startswith(dotted_prefixes)
    ]
    if not selected:
        raise InputError(
            f"train.parameters must select a trainable parameter, got {list(prefixes)}"
        )
    return selected


def _create_optimizer(
    options: TrainOptions, parameters: list[nn.Parameter]
) -> torch.optim.Optimizer:
    learning_rate, momentum, weight_decay = (
        options.learning_rate,
        options.momentum,
        options.weight_decay,
    )
    if options.optimizer == "adamw":
        return torch.optim.AdamW(
            parameters, learning_rate, (momentum, 0.999), weight_decay=weight_decay, fused=True
        )
    return torch.optim.SGD(parameters, learning_rate, momentum, weight_decay=weight_decay)


def _are_all_finite(parameters: Iterable[nn.Parameter]) -> bool:
    return bool(torch.stack([parameter.isfinite().all() for parameter in parameters]).all())


def _compute_mean_loss(
    step_losses: list[Tensor], parameters: list[nn.Parameter], context: str
) -> float:
    """Return the mean of `step_losses`. Raise TrainingError if a loss or weight is not finite."""
    # Checking once per epoch avoids a GPU synchronization at every step.
    losses = torch.stack(step_losses)
    is_finite = losses.isfinite().tolist()
    if not all(is_finite):
        step = is_finite.index(False)
        error = f"step {step + 1}: the loss became {losses[step]:g}".replace("nan", "NaN")
    elif not _are_all_finite(parameters):
        error = f"step {len(step_losses)}: the weights became NaN or infinite"
    else:
        return losses.mean().item()
    raise TrainingError(f"{context}, {error}. Try a lower train.learning_rate, or train.clip_norm.")
