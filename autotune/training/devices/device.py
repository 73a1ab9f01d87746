"""What the training loop needs from a device."""

import time
from typing import Any

import torch
import torch.distributed as dist

from autotune.spec.data import Config


class Device:
    """A device measures and limits one rank's memory, and times its work. The defaults suit one without a queue."""

    backend = "gloo"
    name = "cpu"

    def start(self) -> None:
        """Begins to measure and to limit memory. The process group exists by now."""

    def take_peak(self) -> int:
        """Gives the most bytes that were allocated at once since the last call."""
        raise NotImplementedError

    def lift_limit(self) -> None:
        """Lets the rank take all the memory that the device has."""

    def restore_limit(self) -> None:
        """Brings the limit back, and forgets what was taken without it."""

    def end_warm_up(self) -> None:
        """Prepares for the steps that are timed."""

    def synchronize(self) -> None:
        """Waits for queued work."""

    def stamp(self) -> Any:
        """Marks this point in the device's work, without waiting for it."""
        return time.perf_counter()

    def seconds_between(self, start: Any, end: Any) -> float:
        """Gives the time between two stamps."""
        return float(end - start)

    def host_buffer(self, size: int) -> torch.Tensor:
        """Gives `size` bytes of the host's memory, of the kind that this device copies from fastest."""
        return torch.empty(size, dtype=torch.uint8)

    def highest(self, values: list[float]) -> list[float]:
        """Gives each value's maximum over all ranks."""
        tensor = torch.tensor(values, dtype=torch.float64, device=self.name)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return list(tensor.tolist())

    def memory_report(self) -> Config:
        """Gives this device's fields of a `RankReport`."""
        return {}

    def failure_report(self) -> Config:
        """Gives this device's fields of a `Failure`."""
        return {}
