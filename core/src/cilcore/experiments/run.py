"""Executes one run: trains each task, tests the classes seen so far, and saves the results."""

import contextlib
import functools
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import attrs

from cilcore.data.dataset import Dataset
from cilcore.data.plan import Plan, make_plan
from cilcore.engine.checkpoints import CheckpointManager
from cilcore.engine.learner import Learner, group_digests_by_class
from cilcore.errors import InputError, TrainingError
from cilcore.evaluation.calibration import learn_and_calibrate
from cilcore.evaluation.metrics import compute_accuracies
from cilcore.evaluation.results import Run, describe_run, write_results
from cilcore.events import Note, RunStarted, TaskFinished
from cilcore.experiments.base_task_cache import BaseTaskCache, BaseTaskKey, TrainedTask
from cilcore.experiments.observers import EpochEvaluator
from cilcore.experiments.session import Session
from cilcore.recipe.schema import Recipe
from cilcore.runtime.distributed import check_equal_across_ranks, run_on_rank_zero
from cilcore.storage.model_store import ModelOrigin, SavedModel, restore_learner, save_learner
from cilcore.storage.run_directory import RunDirectory
from cilcore.storage.task_record import PredictionKey, TaskRecord
from cilcore.structures import Example, Task

SECONDS_BETWEEN_CHECKPOINTS = {"cpu": 0, "mps": 60, "cuda": 60}
"""On a GPU, writing a checkpoint can take longer than the epoch."""


@attrs.frozen
class _RunContext:
    """The inputs of a run, which stay fixed from task to task."""

    session: Session
    dataset: Dataset
    plan: Plan
    directory: RunDirectory
    base_task_cache: BaseTaskCache | None


def execute_run(
    session: Session,
    recipe: Recipe,
    claim_output_directory: Callable[[], Path],
    base_task_cache: BaseTaskCache | None = None,
) -> Run:
    """Start a run, or resume the one in its output directory.

    Args:
        session: The resources shared with other runs.
        recipe: The recipe to run.
        claim_output_directory: Called after validation, so that bad input leaves no directory.
        base_task_cache: Supplies the base task, if another run has trained the same one.
    """
    dataset = session.load_dataset(recipe)
    setup_start = time.perf_counter()
    plan = make_plan(recipe, dataset, session.emit)
    learner = _create_learner(session, plan)
    input_digests = dataset.compute_digests([*plan.train, *plan.test])
    input_digests |= {tag: str(digest) for tag, digest in learner.starting_weights.items()}
    check_equal_across_ranks(input_digests, "data or starting weights")

    directory = RunDirectory(claim_output_directory())
    context = _RunContext(session, dataset, plan, directory, base_task_cache)
    rank_zero = run_on_rank_zero(directory)
    with _lock_directory(directory):
        if results := rank_zero.read_results():
            rank_zero.record_recipe(plan.recipe.to_table(), session.registry)
            return _reuse_finished_run(context, Run(directory.path, results))
        rank_zero.record_inputs(input_digests)
        rank_zero.record_recipe(plan.recipe.to_table(), session.registry)
        session.emit(RunStarted(directory.path))
        setup_seconds = time.perf_counter() - setup_start

        origin, checksum = _create_model_origin(context), None
        if saved_model := rank_zero.read_model():
            learner, checksum = _resume_learner(context, saved_model)
        records = rank_zero.read_task_records()
        records += [TaskRecord()] * (len(learner.model.tasks) - len(records))
        session.feature_extractor.begin_run()

        # A resumed model's last task is tested again, as its record may be incomplete.
        for index in range(max(0, len(learner.model.tasks) - 1), len(plan.tasks)):
            if index == len(learner.model.tasks):
                learner, record = _train_next_task(context, learner)
                records[index:] = [record]
                rank_zero.write_task_records(records)

            test_start = time.perf_counter()
            checksum = run_on_rank_zero(save_learner)(
                learner, origin, directory.model_path, replaces=checksum, keep_previous=False
            )
            examples = _load_test_examples(context, learner)
            predictions = learner.classify(examples, "testing")
            records[index] = attrs.evolve(
                records[index],
                prediction_counts=_count_predictions(plan, examples, predictions),
                testing_seconds=time.perf_counter() - test_start,
                has_shared_features=session.feature_extractor.has_cross_run_hits,
            )
            rank_zero.write_task_records(records)
            [accuracy] = compute_accuracies(records[index].count_pairs(), [learner.model.classes])
            session.emit(TaskFinished(index + 1, accuracy))

        results = describe_run(plan, dataset, learner, records, setup_seconds)
        # Timings differ between ranks, so every rank returns the results that rank 0 wrote.
        results = run_on_rank_zero(write_results)(directory.path, examples, predictions, results)
        return Run(directory.path, results)


def _create_learner(session: Session, plan: Plan) -> Learner:
    method, seed = plan.recipe.method, plan.recipe.seed
    learner = Learner(method, seed, session.device, session.emit, session.feature_extractor)
    learner.model.check_tasks([task.classes for task in plan.tasks])
    learner.load_pretrained()
    return learner


@contextlib.contextmanager
def _lock_directory(directory: RunDirectory) -> Iterator[None]:
    with contextlib.ExitStack() as exit_stack:
        run_on_rank_zero(directory).acquire_lock(exit_stack)
        yield
    run_on_rank_zero(directory).remove_resume_files()


def _reuse_finished_run(context: _RunContext, run: Run) -> Run:
    if run.results["data"]["split_fingerprint"] != context.dataset.compute_fingerprint(
        *context.plan.subsets
    ):
        raise InputError(f"cannot resume {run.folder}: it finished on different data")
    context.session.emit(Note(f"{run.folder} had already finished"))
    return run


def _create_model_origin(context: _RunContext) -> ModelOrigin:
    dataset, plan = context.dataset, context.plan
    has_boxes = {name: source.has_boxes for name, source in dataset.sources.items()}
    return ModelOrigin(plan.recipe.to_table(), has_boxes, dataset.get_intensity_scales(plan.train))


def _resume_learner(context: _RunContext, saved_model: SavedModel) -> tuple[Learner, str]:
    """Return the saved learner and its checksum, if it has learned only this run's samples."""
    session = context.session
    learner, _, checksum = restore_learner(
        saved_model, session.device, session.registry, session.emit, session.feature_extractor
    )
    finished_tasks = context.plan.tasks[: len(learner.model.tasks)]
    examples = context.dataset.load_examples(
        sample for task in finished_tasks for sample in task.items
    )
    if learner.learned != group_digests_by_class(examples):
        raise InputError(
            f"cannot resume {context.directory.path}: its model was trained on additional samples"
        )
    session.emit(Note(f"resuming after task {len(finished_tasks)}"))
    return learner, checksum


def _train_next_task(context: _RunContext, learner: Learner) -> tuple[Learner, TaskRecord]:
    """Return the learner after its next task, which may be a cached one, and the task's record."""
    session, tasks, index = context.session, context.plan.tasks, len(learner.model.tasks)
    start = time.perf_counter()
    session.memory_monitor.reset_peak()
    task = Task(tasks[index].classes, context.dataset.load_examples(tasks[index].items))
    # A run's only task is also its last, which is calibrated and therefore not shared.
    cache = context.base_task_cache if index == 0 and len(tasks) > 1 else None
    # A cache on disk stores the checkpoint of the last epoch.
    train = functools.partial(_train_task, context, learner, task, bool(cache and cache.directory))
    if cache:
        key = BaseTaskKey.from_task(learner, task, session.score_epochs)
        trained = cache.get_or_train(train, key, context.directory.checkpoint_path)
    else:
        trained = train()
    return trained.learner, TaskRecord(
        epochs=trained.history,
        is_training_shared=trained.is_shared,
        peak_memory_bytes=session.memory_monitor.measure_peak(),
        training_seconds=time.perf_counter() - start,
    )


def _train_task(
    context: _RunContext, learner: Learner, task: Task[Example], always_save_last_epoch: bool
) -> TrainedTask:
    """Train from any checkpoint of the task, and calibrate if it is the run's last."""
    session, directory = context.session, context.directory
    finished_count = len(learner.model.tasks)
    checkpoints = CheckpointManager(
        directory.checkpoint_path,
        finished_count + 1,
        learner.trained_parts,
        SECONDS_BETWEEN_CHECKPOINTS[session.device.type],
        always_save_last_epoch=always_save_last_epoch,
    )
    evaluator = None
    if session.score_epochs:
        load_examples = functools.partial(_load_test_examples, context, learner)
        evaluator = EpochEvaluator(learner.model, load_examples, session.emit)
    try:
        if finished_count + 1 == len(context.plan.tasks):
            learn_and_calibrate(learner, task, checkpoints, evaluator)
        else:
            learner.learn(task, checkpoints, evaluator)
    except TrainingError as error:
        hint = f" The model after task {finished_count} is in {directory.model_path}."
        raise TrainingError(f"{error}{hint if finished_count else ''}") from error
    return TrainedTask(learner, checkpoints.history)


def _load_test_examples(context: _RunContext, learner: Learner) -> Sequence[Example]:
    classes = set(learner.model.classes)
    return context.dataset.load_examples(s for s in context.plan.test if s.label in classes)


def _count_predictions(
    plan: Plan, examples: Sequence[Example], predictions: Sequence[str]
) -> Counter[PredictionKey]:
    return Counter(
        PredictionKey(example.label, prediction, example.id in plan.leaked)
        for example, prediction in zip(examples, predictions, strict=True)
    )
