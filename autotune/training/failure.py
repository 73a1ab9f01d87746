"""Turns the error that ended a rank into plain data, and names it if it is one of our own."""

import contextlib
import time
import traceback
from collections.abc import Iterator

import torch

from autotune.spec.data import Config
from autotune.spec.record import Failure, FailureKind
from autotune.training.devices.cpu import CpuDevice
from autotune.training.devices.cuda import DeviceBusy
from autotune.training.devices.device import Device
from autotune.training.observer import Observation


class KnobIgnored(RuntimeError):
    """The script undid a knob, so the trial would measure another candidate."""


_KINDS = {
    KnobIgnored: FailureKind.KNOB_IGNORED,
    DeviceBusy: FailureKind.DEVICE_BUSY,
    torch.OutOfMemoryError: FailureKind.OUT_OF_MEMORY,  # which a CPU rank's meter raises too
}


def describe_failure(observation: Observation, device: Device | None) -> Failure | None:
    """Gives the failure that ended the observation, or None if it ended well."""
    error = observation.error
    if error is None:
        return None
    fields: Config = {
        "at": time.time(),
        "message": f"{type(error).__name__}: {error}".strip(),
        "kind": _kind_of(error),
        "phase": observation.phase,
        "traceback": "".join(traceback.format_exception(error)),
    }
    if not fields["kind"] and isinstance(device, CpuDevice) and _went_over_the_cap(observation.findings):
        # The meter has raised its error, and something such as TorchScript has passed on only the words.
        fields["kind"] = FailureKind.OUT_OF_MEMORY
    if device:
        with contextlib.suppress(RuntimeError):  # after a CUDA error, the device answers nothing more
            fields |= device.failure_report()
    return Failure(**fields)


def _kind_of(error: Exception) -> FailureKind | None:
    for cause in _with_its_causes(error):
        for error_class, kind in _KINDS.items():
            if isinstance(cause, error_class):
                return kind
    return None


def _with_its_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Gives the error, and then each one that a script or a library has wrapped in it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _went_over_the_cap(findings: Config) -> bool:
    cap = findings.get("cap_bytes")
    peaks = findings.get("phase_peak_bytes", {})
    return bool(cap) and any(peak > cap for peak in peaks.values())
