"""Implements `cilcore.Model`, whose methods `components.interfaces` documents."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Self, override

import torch
from torch import Tensor

from cilcore.components import interfaces
from cilcore.components.forward_config import ForwardConfig
from cilcore.components.interfaces import AnalyticSolver, Backbone, Head
from cilcore.engine.confidence import Confidence
from cilcore.engine.exemplars import ExemplarRequirement
from cilcore.engine.feature_extractor import FeatureExtractor
from cilcore.events import Emit, Progress, ignore
from cilcore.runtime.devices import get_float64_device
from cilcore.runtime.micro_batching import forward_across_ranks, forward_in_micro_batches
from cilcore.structures import Example, Features, Outputs

SCORING_CHUNK_SIZE = 2048
MIN_BFLOAT16_IMAGE_SIZE = 32
"""Smaller images shrink to a 1 x 1 map before a strided convolution, for whose weights torch's
bfloat16 backward pass on a CPU returns uninitialized memory."""


class Model(interfaces.Model):
    """The engine's model: the plugin interface, plus what only core may change."""

    confidence: Confidence

    def __init__(
        self,
        backbone: Backbone,
        head: Head | None,
        classifier: AnalyticSolver | None,
        device: torch.device,
        forms: int = 1,
        exemplar_requirement: ExemplarRequirement | None = None,
        feature_extractor: FeatureExtractor | None = None,
    ) -> None:
        super().__init__()
        self.forms, self.exemplar_requirement = forms, exemplar_requirement
        self.device, self.solver_device = device, get_float64_device(device)
        self.solver_dtype = torch.float64
        self.backbone = backbone.to(device)
        self.head = head.to(device) if head else None
        self.classifier = classifier.to(self.solver_device) if classifier else None
        self.confidence = Confidence(backbone.width)
        self.tasks = []
        self._feature_extractor = feature_extractor or FeatureExtractor()
        self._forward_config = ForwardConfig()
        self.eval()

    @property
    @override
    def forward_config(self) -> ForwardConfig:
        return self._forward_config

    @contextmanager
    def use_forward_config(self, config: ForwardConfig) -> Iterator[None]:
        """Make `config` the default of `forward` and `features` inside the context."""
        previous_config, self._forward_config = self._forward_config, config
        try:
            yield
        finally:
            self._forward_config = previous_config

    @override
    def check_tasks(self, tasks: Sequence[Sequence[str]]) -> None:
        classes, class_sets = set(self.classes), []
        for task in tasks:
            class_sets.append((classes, set(task)))
            classes = classes | set(task)
            if self.head:
                self.head.check_classes(self.forms * len(classes))
        if self.exemplar_requirement:
            # The last task needs the largest buffer, so its error gives a size that suits all.
            for known_classes, task_classes in reversed(class_sets):
                self.exemplar_requirement.check_task(known_classes, task_classes)

    @override
    def add_task(self, classes: Sequence[str]) -> None:
        known_classes = set(self.classes)
        new_classes = tuple(name for name in classes if name not in known_classes)
        if self.head:
            self.head.check_classes(self.forms * (len(known_classes) + len(new_classes)))
        self.confidence.reset_calibration()
        if self.head:
            self.head.grow(self.forms * (len(known_classes) + len(new_classes)))
            self.head.to(self.device)
        self.tasks.append(new_classes)
        self.backbone.grow(len(self.tasks))
        self.backbone.to(self.device)
        self.eval()

    @override
    def labels(self, examples: Sequence[Example]) -> Tensor:
        class_indices = {name: index for index, name in enumerate(self.classes)}
        return torch.tensor(
            [class_indices[example.label] for example in examples], dtype=torch.long
        )

    @override
    def forward(self, images: Tensor, config: ForwardConfig | None = None) -> Outputs:
        assert self.head, "a recipe that trains has a head"
        config = config or self.forward_config
        forward_backbone = functools.partial(
            forward_in_micro_batches,
            functools.partial(self.features, config=config),
            config.micro_batch_size,
        )
        outputs: Outputs = self.head(forward_across_ranks(forward_backbone, images))
        return outputs

    @override
    def features(self, images: Tensor, config: ForwardConfig | None = None) -> Features:
        config = config or self.forward_config
        run_backbone = _compile_backbone_runner() if config.use_compile else _run_backbone
        if not config.mixed_precision or images.shape[-1] < MIN_BFLOAT16_IMAGE_SIZE:
            return run_backbone(self.backbone, images)
        with torch.autocast(self.device.type, torch.bfloat16):
            features = run_backbone(self.backbone, images)
        return Features(features.pooled.float(), features.stages, features.penalty)

    @override
    def embed(
        self,
        examples: Sequence[Example],
        emit: Emit = ignore,
        work: str = "",
        vary: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        return self._feature_extractor.extract_features(
            self.backbone,
            examples,
            device=self.device,
            report_progress=lambda done, total: emit(Progress(work, done, total)),
            augment=vary,
            is_training=self.training,
        )

    @override
    def solver_inputs(self, solver: AnalyticSolver, pooled: Tensor) -> Tensor:
        if self.head and solver.options.inputs == "adapted":
            pooled = self.head.adapt(pooled)
        return pooled.to(self.solver_device).to(self.solver_dtype)

    @override
    @torch.no_grad()
    def scores(self, pooled: Tensor) -> Tensor:
        return torch.cat([self.block_scores(block) for block in pooled.split(SCORING_CHUNK_SIZE)])

    @override
    def probabilities(self, pooled: Tensor) -> Tensor:
        return self.confidence.probabilities(self.scores(pooled).cpu().double())

    @override
    def block_scores(self, pooled: Tensor) -> Tensor:
        if self.classifier:
            scores: Tensor = self.classifier(self.solver_inputs(self.classifier, pooled))
            return scores
        assert self.head, "a recipe has a head or a classifier"
        return self.head.class_scores(self.head(Features(pooled)).logits)[:, :: self.forms]

    @override
    def create_snapshot(self) -> Self:
        snapshot = self.copy_for_evaluation(share_classifier=True)
        for module in (snapshot.backbone, snapshot.head):
            if module is not None:
                module.requires_grad_(False)
        return snapshot

    @override
    def in_float32(self) -> Self:
        model = copy.deepcopy(self).cpu().float().requires_grad_(False)
        model.device = model.solver_device = torch.device("cpu")
        model.solver_dtype = torch.float32
        return model

    @override
    def classify(self, pooled: Tensor) -> list[str]:
        classes = self.classes
        return [classes[label] for label in self.scores(pooled).argmax(dim=1).tolist()]

    def copy_for_evaluation(self, *, share_classifier: bool) -> Self:
        """Return a copy in evaluation mode with no cache, and a shared classifier or none."""
        classifier = self.classifier if share_classifier else None
        memo = {id(self.classifier): classifier, id(self._feature_extractor): FeatureExtractor()}
        return copy.deepcopy(self, memo).eval()


def _run_backbone(backbone: Backbone, images: Tensor) -> Features:
    features: Features = backbone(images)
    return features


@functools.cache
def _compile_backbone_runner() -> Callable[[Backbone, Tensor], Features]:
    return torch.compile(_run_backbone)
