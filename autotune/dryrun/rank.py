"""One rank of N, run through the same loop as a trial, on a device without data."""

import logging
import os
import warnings
from typing import Any, NamedTuple

import deepspeed
import torch.distributed as dist
from deepspeed import DeepSpeedEngine
from torch.testing._internal.distributed.fake_pg import FakeStore

from autotune.dryrun import experts, like_cuda, stand_ins
from autotune.dryrun.device import DryDevice
from autotune.dryrun.fast_kernels import replace_fast_kernels
from autotune.dryrun.host import HostWatch
from autotune.dryrun.miniature import Scaler
from autotune.dryrun.quantized import replace_quantized_kernels
from autotune.dryrun.saving import DrySave, saver_of
from autotune.dryrun.steps import Steps
from autotune.dryrun.timeline import make_timeline
from autotune.spec.data import Phase, get_key
from autotune.spec.dry_run import DryRank, DryRequest
from autotune.spec.trace import Trace
from autotune.spec.trial import Trial
from autotune.training.compat import ops
from autotune.training.compat.patching import replace
from autotune.training.hooks import Hooks, Rehearsal
from autotune.training.observer import Observation
from autotune.training.workloads.run import run_rank
from autotune.worker import calls

_NO_LIMIT_BYTES = 1 << 60
# Each further rank costs a dry run, so it must hold more than the others by this share of the peak.
_MIN_SHARE_FOR_ANOTHER_RANK = 0.002


class _EndOfTraining(NamedTuple):
    """What the dry device had seen when the save began. Times are the ledger's."""

    time: int
    peak: int
    peak_time: int
    trace: Trace | None


class _DryHooks(Hooks):
    """Tells the dry device about the engine and its phases, and has it save after the warm-up."""

    def __init__(self, request: DryRequest, device: DryDevice, save: DrySave) -> None:
        self.engine: DeepSpeedEngine = None
        self.before_the_save: _EndOfTraining | None = None
        self.entered: list[tuple[int, Phase]] = []  # each phase, with the ledger's time at its start
        miniature, stage = request.miniature, request.trial.zero_stage
        self.scaler = Scaler(miniature, device.ledger, self.entered, stage) if miniature else None
        self._request = request
        self._device = device
        self._save = save

    def on_attach(self, engine: DeepSpeedEngine) -> None:
        self.engine = engine
        self._device.categories.learn(engine)
        if self.scaler:
            self.scaler.watch(engine.module)
        if _splits_tensors(self._request.trial):  # it would compare the first batch with that of another rank
            engine.first_dataloader_check.remove()
        if self._request.trial.device == "cuda":
            self._device.ledger.hold(like_cuda.cublas_workspaces(self._request.capability), True, "other")
            engine.tput_timer.start_step = 0  # from the third update on, it waits for the GPU in every micro step
            if self._request.shortcuts:
                # The first update only has to make the optimizer's state, so its first micro step counts as its last.
                engine.micro_steps += engine.gradient_accumulation_steps() - 1

    def on_phase(self, phase: Phase) -> None:
        self._device.categories.phase = phase
        self.entered.append((len(self._device.ledger.on_device), phase))

    def rehearsals(self) -> list[Rehearsal]:
        return [("save", self._end_with_a_save)]

    def so_far(self) -> _EndOfTraining:
        """Gives what the device has seen until now."""
        device = self._device
        trace = device.recorder.trace() if self._request.trial.device == "cuda" else None
        return _EndOfTraining(len(device.ledger.on_device), device.peak, device.peak_time, trace)

    def _end_with_a_save(self) -> None:
        self.before_the_save = self.so_far()
        self._save.run(self.engine)


class DryWatch:
    """Follows the training of one dry rank by its hooks, and makes the reply of what they saw."""

    def __init__(self, request: DryRequest, device: DryDevice) -> None:
        self._request = request
        self._device = device
        self._is_on_cpu = request.trial.device == "cpu"
        self._host = HostWatch(device.ledger, self._is_on_cpu)
        self._save = DrySave(saver_of(request), device.ledger, self._host)
        self._phases = _DryHooks(request, device, self._save)
        self._steps = Steps(device.tally)
        self.hooks: list[Hooks] = [self._phases, self._host, self._steps]

    def reply(self, observation: Observation) -> DryRank:
        """Gives the rank's memory and work, or raises the error that ended its training."""
        if observation.error:
            raise observation.error
        request, device, phases = self._request, self._device, self._phases
        training = phases.before_the_save or phases.so_far()
        other_ranks = []
        if request.rank == 0:
            other_ranks = _other_full_ranks(phases.engine.optimizer, request.trial.dims.ranks, training.peak)
        return DryRank(
            phase_peak_bytes=observation.findings["phase_peak_bytes"],
            made_of=device.ledger.held_at(training.peak_time if self._is_on_cpu else device.peak_time),
            host=self._host.peaks(request.miniature.scale if request.miniature else 1),
            saver=self._save.saver,
            save_failure=self._save.failure,
            micro_steps=self._steps.micro_steps,
            update=self._steps.update,
            other_ranks=other_ranks,
            timeline=make_timeline(device.ledger, phases.entered, training.time),
            trace=training.trace,
            scaled=phases.scaler.scaled() if phases.scaler else None,
        )


@calls.DRY_RUN.answered_by
def dry_run(request: DryRequest) -> DryRank:
    """Trains the trial as one of its ranks, without data, and gives that rank's memory and work."""
    device = start_dry_rank(request)
    watch = DryWatch(request, device)
    with device.mode:
        observation = run_rank(request.trial, device, watch.hooks)
    return watch.reply(observation)


def start_dry_rank(request: DryRequest) -> DryDevice:
    """Makes this process the request's rank, for the rest of its life. The device's mode is yet to be entered."""
    warnings.simplefilter("ignore")
    device = DryDevice(request)
    _patch_libraries(request, device)
    _pose_as_rank(request.rank, request.trial.dims.ranks, request.ranks_per_node)
    return device


def _patch_libraries(request: DryRequest, device: DryDevice) -> None:
    trial = request.trial
    if trial.device == "cuda":
        like_cuda.imitate_cuda(
            device.ledger, device.recorder, request.capability, trial.memory_bytes or _NO_LIMIT_BYTES
        )
    else:
        replace(deepspeed.utils.nvtx, "enable_nvtx", False)  # only the trace of a GPU counts its marks
    stand_ins.replace_compiled_ops(device.tally)
    replace_quantized_kernels(device)
    replace_fast_kernels(request.fast_kernels, device)
    if get_key(trial.ds_config, "expert_parallel.enabled"):
        experts.balance_the_load()
        if _splits_tensors(trial):
            experts.deal_out_tokens()
        if trial.device == "cuda":
            experts.replace_triton_kernels(device.tally, device.mode.forget_values)
    if trial.zero_stage == 3 and request.shortcuts:
        stand_ins.replace_loops_over_ranks(device.recorder, device.ledger)
        stand_ins.remember_parameter_lists()


def _splits_tensors(trial: Trial) -> bool:
    return int(get_key(trial.ds_config, "tensor_parallel.autotp_size", 1)) > 1


def _pose_as_rank(rank: int, ranks: int, ranks_per_node: int) -> None:
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks))
    os.environ.update(LOCAL_RANK=str(rank % ranks_per_node), LOCAL_SIZE=str(ranks_per_node))
    ops.skip_shared_memory_op()
    dist.init_process_group("fake", rank=rank, world_size=ranks, store=FakeStore())
    deepspeed.init_distributed("fake", auto_mpi_discovery=False)


def _other_full_ranks(zero: Any, ranks: int, peak: int) -> list[int]:
    """Gives the ranks that may be fuller than rank 0.

    In stages 1 and 2 a rank keeps the whole gradient of every parameter that reaches into its shard. So ranks differ:
    the last gets its gradients first, and one may hold more of them than the others.
    """
    is_stage_1_or_2 = hasattr(zero, "param_to_partition_ids") and not hasattr(zero, "parameter_offload")
    if not is_stage_1_or_2:
        return []
    # Neighbours that split tensors or experts have the same place in their groups of ZeRO. One stands for them all.
    neighbours = [ranks // dist.get_world_size(group) for group in zero.real_dp_process_group]
    held = dict.fromkeys(range(0, ranks, min(neighbours)), 0)
    for index, group in zero.param_to_partition_ids.items():
        for parameter, owners in group.items():
            for owner in owners:
                for rank in range(owner * neighbours[index], (owner + 1) * neighbours[index], min(neighbours)):
                    held[rank] += zero.param_dict[parameter].nbytes
    last = max(held)
    fullest = max(held, key=held.__getitem__)
    others = {last}
    if held[fullest] - max(held[0], held[last]) > _MIN_SHARE_FOR_ANOTHER_RANK * peak:
        others.add(fullest)
    return sorted(others - {0})
