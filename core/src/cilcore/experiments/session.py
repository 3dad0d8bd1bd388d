"""Sets up what all the runs of one `run`, `repeat` or `sweep` call share."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch

from cilcore.components.registry import Registry
from cilcore.data.dataset import Dataset
from cilcore.engine.feature_extractor import FeatureExtractor
from cilcore.events import Event
from cilcore.experiments.observers import PeakMemoryMonitor
from cilcore.recipe.schema import Recipe, Source
from cilcore.runtime import distributed
from cilcore.runtime.devices import select_device


class Session:
    """The device, plugins, data set and cached features that consecutive runs share."""

    def __init__(self, device: torch.device, registry: Registry, score_epochs: bool) -> None:
        self.device, self.registry, self.score_epochs = device, registry, score_epochs
        self.feature_extractor = FeatureExtractor(use_cache=True)
        self.memory_monitor = PeakMemoryMonitor()
        self._sources: Mapping[str, Source] = {}

    def load_dataset(self, recipe: Recipe) -> Dataset:
        """Return the recipe's data set, reusing the previous one if the sources are the same."""
        sources = recipe.with_data_options(fold=0, split_seed=None).sources
        if sources != self._sources:
            self._dataset, self._sources = Dataset(recipe.sources, self.emit), sources
        return self._dataset

    def emit(self, event: Event) -> None:
        """Sample the memory use, and on rank 0 send `event` to the plugins."""
        self.memory_monitor.sample_if_due()
        if distributed.get_process_group().rank == 0:
            self.registry.emit(event)


@contextmanager
def open_session(device: str, plugins: Iterable[object], score_epochs: bool) -> Iterator[Session]:
    """Register `plugins`, select `device`, and join any other processes of a torchrun job."""
    session = Session(
        registry=Registry(plugins), device=select_device(device), score_epochs=score_epochs
    )
    with distributed.init_distributed(session.device):
        yield session
