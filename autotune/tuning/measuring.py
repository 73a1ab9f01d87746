"""Puts the rates that a run's devices really reach into its setup."""

import math
from collections.abc import Callable
from pathlib import Path

from autotune.inputs.job import Job
from autotune.launch.pool import Pool
from autotune.spec.errors import MachineLost, RunFailed
from autotune.spec.rates import MeasuredRates, RatesReply, RatesRequest
from autotune.spec.setup import Setup
from autotune.spec.units import GIB, format_plain

MEASURED_DEVICES = ("cuda",)  # trials on CPU ranks are so short that they correct the rough rates sooner
MOST_BYTES = GIB  # enough for matrices with sides of 8192, and an all-gather of 512 MiB
SECONDS_EACH = 0.7
_PATIENCE_SECONDS = 120.0  # most of which is for importing torch and starting NCCL
_MOST_OF_THE_TIME = 0.2  # of a job with a deadline, so that a hang leaves time for trials


def with_measured_rates(setup: Setup, job: Job, pool: Pool, logs: Path, check: Callable[[], None]) -> Setup:
    """Gives the setup with the measured rates in its card, and a note that says them or why there are none."""
    request = RatesRequest(
        device=setup.hardware.device,
        gpus=setup.dims.ranks,
        precision=setup.hardware.precisions[0] if setup.precision == "fp32" else setup.precision,
        memory_bytes=setup.memory_bytes,
        host_memory_bytes=setup.host_memory_bytes,
        most_bytes=MOST_BYTES,
        seconds=SECONDS_EACH,
        launch=setup.script.launch if setup.script else None,
    )
    logs.mkdir(parents=True, exist_ok=True)
    try:
        reply = pool.measure(request, logs, _patience(job), check)
    except MachineLost:  # the run connects again, and then measures
        raise
    except RunFailed as error:
        reply = RatesReply(reason=str(error))
    if not reply.rates:
        reason = (reply.reason or "a rank gave no rates").rstrip(".")
        note = f"Measuring the GPUs failed, so predictions use their rated figures: {reason} (see logs/{logs.name})."
        return setup.model_copy(update={"notes": [*setup.notes, note]})
    card = setup.card.model_copy(update=reply.rates.model_dump(exclude_none=True))
    return setup.model_copy(update={"card": card, "notes": [*setup.notes, _note_on(reply.rates)]})


def _patience(job: Job) -> float:
    """A job's long timeout is for its model's steps, so it does not prolong a measurement that hangs."""
    return min(_PATIENCE_SECONDS, job.trial_timeout or math.inf, (job.time or math.inf) * _MOST_OF_THE_TIME)


def _note_on(rates: MeasuredRates) -> str:
    parts = [f"{_rounded(rates.matmul_tflops)} TFLOPS in a matrix product"]
    if rates.collective_gb_per_s:
        parts.append(f"{_rounded(rates.collective_gb_per_s)} GB/s in an all-gather within a node")
    if rates.across_nodes_gb_per_s:
        parts.append(f"{_rounded(rates.across_nodes_gb_per_s)} GB/s in an all-gather across nodes")
    from_host = f"{_rounded(rates.host_copy_gb_per_s)} GB/s in a copy from the host"
    return f"Predictions use the rates that were measured on each GPU: {', '.join(parts)} and {from_host}."


def _rounded(rate: float) -> str:
    return f"{rate:.0f}" if rate >= 100 else format_plain(rate, 3)
