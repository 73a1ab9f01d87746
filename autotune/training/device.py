"""What the training loop needs from a device, and the CPU's way of giving it."""

import contextlib
import time
from typing import Any

import torch
import torch.distributed as dist

from autotune.spec.data import Config
from autotune.training.meter import Meter


class Device:
    backend = "gloo"
    name = "cpu"

    def start(self) -> None:
        """Begins to measure and to limit memory. The process group exists by now."""

    def take_peak(self) -> int:
        """The most bytes allocated at once since the last call."""
        raise NotImplementedError

    def end_warm_up(self) -> None:
        """The steps that follow are timed."""

    def synchronize(self) -> None:
        """Waits for queued work."""

    def stamp(self) -> Any:
        """Marks this point in the device's work, without waiting for it."""
        return time.perf_counter()

    def seconds_between(self, start: Any, end: Any) -> float:
        return float(end - start)

    def highest(self, values: list[float]) -> list[float]:
        """Each value's maximum over all ranks."""
        tensor = torch.tensor(values, dtype=torch.float64, device=self.name)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return list(tensor.tolist())

    def memory_report(self) -> Config:
        """Fields of a `RankReport`."""
        return {}

    def failure_report(self) -> Config:
        """Fields of a `Failure`."""
        return {}


class CpuDevice(Device):
    """The meter slows every operation, so it watches start-up and the warm-up steps only."""

    def __init__(self, limit: int | None) -> None:
        self._meter = Meter(limit)
        self._metering = contextlib.ExitStack()
        self._is_metering = False

    def start(self) -> None:
        # Compiled code allocates through this function, out of the dispatcher's sight.
        guards = torch._C._dynamo.guards
        allocate = guards._empty_strided_cpu

        def metered(*args: Any) -> torch.Tensor:
            return self._meter.track(allocate(*args)) if self._is_metering else allocate(*args)

        guards._empty_strided_cpu = metered
        self._metering.enter_context(self._meter)
        self._is_metering = True

    def take_peak(self) -> int:
        return self._meter.take_peak()

    def end_warm_up(self) -> None:
        self._metering.close()
        self._is_metering = False

    def memory_report(self) -> Config:
        return {"cap_bytes": self._meter.limit}
