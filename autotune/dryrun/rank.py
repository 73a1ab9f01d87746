"""One rank of N, run through the same loop as a trial, on a device without data."""

import logging
import os
import warnings
from typing import Any

import deepspeed
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from autotune.dryrun import like_cuda, stand_ins
from autotune.dryrun.holders import Holders
from autotune.dryrun.ledger import Ledger
from autotune.dryrun.mode import ShapesOnly
from autotune.dryrun.request import DryRank, DryRequest
from autotune.dryrun.tally import Tally
from autotune.dryrun.timeline import make_timeline
from autotune.spec.data import Config, Phase
from autotune.spec.estimate import Work
from autotune.training import ops
from autotune.training.device import Device
from autotune.training.loop import Loop
from autotune.training.observer import Observer

_WORTH_A_RANK = 0.002  # of the peak


class DryDevice(Device):
    def __init__(self, request: DryRequest) -> None:
        is_cuda = request.trial.device == "cuda"
        self.ledger = Ledger(rounds_like_cuda=is_cuda)
        self.holders = Holders(self.ledger)
        self.tally = Tally(is_cuda, request.trial.gpus)
        self.mode = ShapesOnly(is_cuda, self.ledger, self.holders, self.tally)
        self.name = str(self.mode.device)
        self.peak, self.peak_time = 0, 0
        self.work: list[Work] = []  # of each call of the engine
        self.entered: list[tuple[int, Phase]] = []  # with the ledger's time

    def enter(self, phase: Phase) -> None:
        self.holders.phase = phase
        self.entered.append((len(self.ledger.on_device), phase))

    def take_peak(self) -> int:
        peak, time = self.ledger.take_peak()
        if peak > self.peak:
            self.peak, self.peak_time = peak, time
        work = self.tally.take()
        if self.holders.phase != "evaluate":
            self.work.append(work)
        return peak

    def highest(self, values: list[float]) -> list[float]:
        return values


def dry_run(given: Config) -> Config:
    warnings.simplefilter("ignore")
    request = DryRequest(**given)
    trial, device = request.trial, DryDevice(request)
    if trial.device == "cuda":
        like_cuda.imitate_cuda(device.ledger, request.capability, trial.memory_bytes or 1 << 60)
    stand_ins.replace_compiled_ops(device.tally)
    if trial.knobs["zero_stage"] == 3 and request.shortcuts:
        stand_ins.replace_loops_over_ranks()
        stand_ins.remember_parameter_lists()
    _pose_as_rank(request.rank, trial.gpus)
    observer = Observer(device, trial.length, device.enter)
    with device.mode:
        loop = Loop(trial, device)
        engine = loop.engine
        device.holders.learn(engine)
        if trial.device == "cuda":
            device.ledger.hold(like_cuda.cublas_workspaces(request.capability), True, "other")
        loop.train(observer)
        calls = device.work[-3 * engine.gradient_accumulation_steps() :]
        peaks = observer.report()["phase_peak_bytes"]
    return DryRank(
        phase_peak_bytes=peaks,
        made_of=device.ledger.held_at(device.peak_time),
        host_bytes=device.ledger.host_peak,
        micro_step=calls[0] + calls[1],
        boundary_step=calls[-3] + calls[-2],
        update=calls[-1],
        other_ranks=_other_full_ranks(engine.optimizer, trial.gpus, device.peak) if request.rank == 0 else [],
        timeline=make_timeline(device.ledger, device.entered) if request.wants_timeline else None,
    ).model_dump()


def _pose_as_rank(rank: int, ranks: int) -> None:
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    deepspeed.utils.nvtx.enable_nvtx = False
    os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(ranks), LOCAL_SIZE="1")
    ops.skip_shared_memory_op()
    dist.init_process_group("fake", rank=rank, world_size=ranks, store=FakeStore())
    deepspeed.init_distributed("fake", auto_mpi_discovery=False)


def _other_full_ranks(zero: Any, ranks: int, peak: int) -> list[int]:
    """In stages 1 and 2 a rank keeps the whole gradient of every parameter that reaches into its shard.

    So ranks differ: the last gets its gradients first, and one may hold more of them than the others.
    """
    if not hasattr(zero, "param_to_partition_ids") or hasattr(zero, "parameter_offload"):
        return []
    held = [0] * ranks
    for group in zero.param_to_partition_ids.values():
        for parameter, owners in group.items():
            for owner in owners:
                held[owner] += zero.param_dict[parameter].nbytes
    stands_out = max(held) - max(held[0], held[-1]) > _WORTH_A_RANK * peak
    return sorted({held.index(max(held)) if stands_out else 0, ranks - 1} - {0})
