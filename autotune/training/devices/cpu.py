"""A CPU process as a rank's device."""

import contextlib

import torch

from autotune.spec.data import Config
from autotune.training.compat.gloo import mend_gathering
from autotune.training.compat.memory import watch_compiled_allocations
from autotune.training.devices.device import Device
from autotune.training.devices.meter import Meter


class CpuDevice(Device):
    """A CPU rank's memory is counted by a meter. That slows every operation, so it stops after the warm-up steps."""

    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._meter = Meter(limit)
        self._metering = contextlib.ExitStack()
        self._is_metering = False

    def start(self) -> None:
        mend_gathering()
        watch_compiled_allocations(self._track_while_metering)
        self._metering.enter_context(self._meter)
        self._is_metering = True

    def take_peak(self) -> int:
        return self._meter.take_peak()

    def lift_limit(self) -> None:
        self._meter.start_over(limit=None)

    def restore_limit(self) -> None:
        self._meter.start_over(self._limit)

    def end_warm_up(self) -> None:
        self._metering.close()
        self._is_metering = False

    def memory_report(self) -> Config:
        return {"cap_bytes": self._meter.limit}

    def _track_while_metering(self, tensor: torch.Tensor) -> None:
        if self._is_metering:
            self._meter.track(tensor)
