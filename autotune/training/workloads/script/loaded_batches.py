"""Reaches a script's batches where its data loader gives them, before its loss and its other models see them."""

from collections.abc import Callable, Iterator
from typing import Any

from autotune.spec.data import Config
from autotune.training.compat.patching import wrap
from autotune.training.workloads.script.frameworks import Args, Original

Fetch = Callable[[], Any]  # gives a loader's next batch


class LoadedBatches:
    """Has `change` fetch each batch, and gives the script what that returns."""

    def __init__(self, change: Callable[[Fetch], Any]) -> None:
        self.change = change
        self._is_fetching = False
        wrap("torch.utils.data.dataloader", "_BaseDataLoaderIter.__next__", self._next)
        # Accelerate's loaders fetch a batch ahead, so theirs are changed only as they come out.
        wrap("accelerate.data_loader", "DataLoaderShard.__iter__", self._iterate)
        wrap("accelerate.data_loader", "DataLoaderDispatcher.__iter__", self._iterate)

    def _next(self, fetch: Original, iterator: Any, args: Args, kwargs: Config) -> Any:
        return self._changed(fetch)

    def _iterate(self, iterate: Original, loader: Any, args: Args, kwargs: Config) -> Iterator[Any]:
        batches = iterate(*args, **kwargs)
        while True:
            try:
                batch = self._changed(batches.__next__)
            except StopIteration:
                return
            yield batch

    def _changed(self, fetch: Fetch) -> Any:
        if self._is_fetching:  # for a loader round this one
            return fetch()
        self._is_fetching = True
        try:
            return self.change(fetch)
        finally:
            self._is_fetching = False
