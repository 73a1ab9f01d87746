"""The interface of whatever a rank trains."""

import abc
from collections.abc import Callable
from typing import NoReturn

from autotune.training.observer import Observation, Observer

ExitRank = Callable[[Observation], NoReturn]  # delivers the rank's report, and ends its process


class Workload(abc.ABC):
    """What a trial trains: a Hugging Face model, the user's factory, or the user's script."""

    @abc.abstractmethod
    def train(self, observer: Observer) -> None:
        """Starts an engine with the trial's candidate, attaches the observer, and trains until that is done."""
