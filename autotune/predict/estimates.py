"""Makes one estimate of a candidate's dry runs: its memory by the allocator's model, and its time by the timeline."""

from typing import NamedTuple

from autotune.predict import fit
from autotune.predict.constants import CONSTANTS, Constants
from autotune.predict.host import host_figures
from autotune.predict.kernel_time import Machine
from autotune.predict.memory_needs import memory_needs
from autotune.predict.schedule import Schedule, schedule_of
from autotune.predict.step_time import added_up, repeats, seconds_on_cpu
from autotune.spec.data import Candidate
from autotune.spec.dry_run import DryRank
from autotune.spec.estimate import Caveat, Estimate, Work, fullest_in_training
from autotune.spec.setup import Setup


class DryRuns(NamedTuple):
    """A candidate's dry runs, with those of its settings that they do not show."""

    ranks: list[DryRank]  # rank 0, whose work stands for all, and any that may be fuller
    accumulation: int
    caveat: Caveat | None
    allocator_settings: str
    has_flash_attention_3: bool
    scale: float = 1.0  # for a miniature, how many times as large the whole model is

    @property
    def counts(self) -> list[float]:
        """How often each of rank 0's micro steps, and then its update, counts in an optimizer step."""
        return [count * self.scale for count in repeats(len(self.ranks[0].micro_steps), self.accumulation)]

    def schedule(self, rank: DryRank, setup: Setup, constants: Constants = CONSTANTS) -> Schedule:
        """Replays the trace of one of its ranks on the job's GPUs."""
        assert rank.trace
        machine = Machine(setup.card, setup.ranks_per_node, self.has_flash_attention_3, constants)
        return schedule_of(rank.trace, machine)


def estimate_of(dry_runs: DryRuns, setup: Setup, candidate: Candidate) -> Estimate:
    """Gives a candidate's estimate. That of a miniature has none of the allocator's figures."""
    first = dry_runs.ranks[0]
    memories = [rank.scaled or rank for rank in dry_runs.ranks]
    peaks = {phase: max(each.phase_peak_bytes[phase] for each in memories) for phase in memories[0].phase_peak_bytes}
    # On CPU ranks a save's copies count for the host alone, as on a GPU. So the peak is the one that trials measure.
    peak_phase = fullest_in_training(peaks) if setup.on_cpu else max(peaks, key=lambda phase: peaks[phase])
    fullest = max(memories, key=lambda memory: memory.phase_peak_bytes[peak_phase])
    stretches = zip([*first.micro_steps, first.update], dry_runs.counts, strict=True)
    estimate = Estimate(
        knobs=candidate,
        peak_bytes=peaks[peak_phase],
        peak_phase=peak_phase,
        phase_peak_bytes=peaks,
        made_of=fullest.made_of,
        work=sum((work * count for work, count in stretches), Work()),
        predicted_seconds={},
        caveat=dry_runs.caveat.text if dry_runs.caveat else None,
        caveat_cause=dry_runs.caveat.cause if dry_runs.caveat else None,
        saver=first.saver,
        save_failure=next((rank.save_failure for rank in dry_runs.ranks if rank.save_failure), None),
        **host_figures(dry_runs.ranks, setup.ranks_per_node),
    )
    figures = _on_cpu(estimate, setup) if setup.on_cpu else _on_a_gpu(estimate, dry_runs, setup)
    return estimate.model_copy(update=figures)


def _on_cpu(estimate: Estimate, setup: Setup) -> dict[str, object]:
    """A CPU rank's limit counts its tensors alone."""
    peak, seconds = estimate.peak_bytes, seconds_on_cpu(estimate.work, setup)
    return {"predicted_seconds": seconds, "reserved_bytes": peak, "least_memory_bytes": peak}


def _on_a_gpu(estimate: Estimate, dry_runs: DryRuns, setup: Setup) -> dict[str, object]:
    schedules = [dry_runs.schedule(rank, setup) for rank in dry_runs.ranks]
    seconds = added_up(schedules[0].stretches, dry_runs.counts)
    if dry_runs.ranks[0].scaled:
        return {"predicted_seconds": seconds}
    events = [schedule.memory_events for schedule in schedules]
    needs = memory_needs(events, dry_runs.allocator_settings, fit.room_for_tensors(setup))
    seconds["allocator_retries"] = needs.retries * CONSTANTS.retry_seconds  # all ranks wait for the one that retries
    # A trace ends before the save, in which the allocator is taken to lose as much as in training.
    for_the_save = estimate.peak_bytes - estimate.without_save().peak_bytes
    return {
        "predicted_seconds": seconds,
        "reserved_bytes": needs.reserved_bytes + for_the_save,
        "least_memory_bytes": needs.least_bytes + for_the_save + fit.outside_allocator(setup),
        "retries_per_update": needs.retries,
    }
