"""One rank of a trial. It needs neither Ray nor Optuna, so any trial can be repeated by hand:

torchrun --nproc_per_node GPUS -m autotune.training.rank RUN/trials/NNNN/trial.json
"""

import contextlib
import os
import resource
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import deepspeed
import torch
import torch.distributed as dist

from autotune.spec.data import Config, Phase
from autotune.spec.record import Failure, RankReport
from autotune.spec.trial import Trial
from autotune.store.atomic import write_json
from autotune.training import learning, ops
from autotune.training.attention import note_attention_kernel
from autotune.training.cuda import CudaDevice
from autotune.training.device import CpuDevice, Device
from autotune.training.hardware import library_versions
from autotune.training.live import read_live
from autotune.training.observer import Observer
from autotune.training.script.run import ScriptRun

_RECORDED_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


def run_supervised(folder: str, rendezvous: str) -> NoReturn:
    """Runs the trial in `folder`, and leaves its progress and its report there."""
    trial, rank = Trial.model_validate_json(Path(folder, "trial.json").read_bytes()), os.environ["RANK"]
    progress = os.open(Path(folder, f"rank{rank}.phase"), os.O_WRONLY | os.O_CREAT)
    os.environ["AUTOTUNE_SCRATCH"] = folder

    def note_phase(phase: Phase) -> None:
        os.pwrite(progress, phase.ljust(16).encode(), 0)

    note_phase("start_up")
    Rank(trial, lambda report: write_json(Path(folder, f"rank{rank}.json"), report)).run(rendezvous, note_phase)


class Rank:
    def __init__(self, trial: Trial, deliver: Callable[[RankReport], None]) -> None:
        self._trial, self._deliver = trial, deliver
        self._device: Device | None = None
        self._observer: Observer | None = None

    def run(self, rendezvous: str, on_phase: Callable[[Phase], None]) -> NoReturn:
        trial, limit, found = self._trial, self._trial.memory_bytes, Config()
        try:
            device = CudaDevice(limit, int(os.environ["LOCAL_RANK"])) if trial.device == "cuda" else CpuDevice(limit)
            self._device = device
            _join_ranks(device, rendezvous)
            device.start()
            self._observer = observer = Observer(device, trial.length, on_phase, trial.micro_steps_left_out)
            if trial.script:
                ScriptRun(trial, trial.script, device, observer, self._end).run()
            from autotune.training.loop import Loop  # it imports transformers, which a script must be first to do

            loop = Loop(trial, device)
            found["live"] = read_live(loop.engine)
            note_attention_kernel(loop.engine, found["live"])
            weights = learning.sample_weights(loop.engine.module)
            loop.train(observer)
            found["weights_changed"] = weights != learning.sample_weights(loop.engine.module) if weights else None
        except Exception as error:
            self._end(found, error)
        self._end(found, None)

    def _end(self, found: Config, error: Exception | None) -> NoReturn:
        device, observer = self._device, self._observer
        report: Config = {"versions": library_versions(), "environment": _environment(), **found}
        if error:
            report["failure"] = _failure(error, observer.phase if observer else "start_up", device)
        if device and observer:
            with contextlib.suppress(RuntimeError):  # after a CUDA error, the device answers nothing more
                report |= observer.report() | device.memory_report()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        self._deliver(RankReport(**report, host_peak_bytes=peak if sys.platform == "darwin" else peak * 1024))
        sys.stdout.flush()
        os._exit(1 if error else 0)  # gloo can abort in an ordinary exit


def _join_ranks(device: Device, rendezvous: str) -> None:
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    ops.skip_shared_memory_op()
    dist.init_process_group(device.backend, init_method=rendezvous, rank=rank, world_size=ranks)
    deepspeed.init_distributed(device.backend, auto_mpi_discovery=False)


def _environment() -> dict[str, str]:
    allocator = {name: os.environ[name] for name in _RECORDED_VARIABLES if name in os.environ}
    return {"OMP_NUM_THREADS": str(torch.get_num_threads()), **allocator}


def _failure(error: Exception, phase: Phase, device: Device | None) -> Failure:
    details: Config = {"at": time.time(), "phase": phase, "traceback": "".join(traceback.format_exception(error))}
    print(details["traceback"], file=sys.stderr, flush=True)
    with contextlib.suppress(RuntimeError):
        details |= device.failure_report() if device else {}
    return Failure(message=f"{type(error).__name__}: {error}".strip(), **details)


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)

    def show(report: RankReport) -> None:
        if os.environ["RANK"] == "0":
            print(report.model_dump_json())

    Rank(Trial.model_validate_json(Path(sys.argv[1]).read_bytes()), show).run("env://", lambda phase: None)


if __name__ == "__main__":
    main()
