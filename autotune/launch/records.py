"""Folds the ranks' reports into the trial's record."""

import statistics
from typing import Any

from autotune.launch.failures import Ending, host_peak
from autotune.launch.node import NodeState
from autotune.spec.data import Config, Phase
from autotune.spec.record import RankReport, Record
from autotune.spec.trial import Trial
from autotune.spec.units import format_size


def make_record(number: int, trial: Trial, nodes: list[NodeState], ending: Ending, **fields: Any) -> Record:
    reports = [rank.report for node in nodes for rank in node.ranks if rank.report]
    values: Config = {"host_peak_bytes": max(map(host_peak, nodes), default=None)}
    if reports:
        values |= _memory(reports) | reports[0].model_dump(include={"live", "environment", "versions"})
        values["training_seconds"] = max(report.training_seconds for report in reports)
    if ending.status == "ok" and values["cap_bytes"] and values["peak_bytes"] > values["cap_bytes"]:
        # The cap sinks once the kernels are loaded, by which time the peak of start-up has passed.
        reason = (
            f"its peak of {format_size(values['peak_bytes'])} is over the cap of {format_size(values['cap_bytes'])}"
        )
        ending = Ending("oom", reason, 0)
    if ending.status == "ok" and trial.purpose != "survey":
        values |= _speed(trial, reports)
        ending = _judge(trial, reports, values)
        if ending.status == "wrong":
            values["tokens_per_s"] = None
    elif ending.status in ("oom", "host_oom") and ending.phase:
        values["peak_phase"] = ending.phase
    if ending.rank is not None:
        values["log"] = f"trials/{number:04}/rank{ending.rank}.log"
    return Record(
        number=number,
        status=ending.status,
        reason=ending.reason,
        failed_at=ending.at,
        **values | fields | trial.record_fields(),
    )


def _judge(trial: Trial, reports: list[RankReport], values: Config) -> Ending:
    if None in values["losses"]:
        return Ending("wrong", "its loss is not finite", 0)
    if any(report.weights_changed is False for report in reports):
        return Ending("wrong", "its weights did not change", 0)
    timed, length = values["update_seconds"], trial.length
    if length.best_seconds and length.is_too_slow(timed):
        return Ending("slow", f"an update took {min(timed) / length.best_seconds:.2f} times as long as the best's")
    return Ending("ok")


def _memory(reports: list[RankReport]) -> Config:
    peaks: dict[Phase, int] = {}
    for report in reports:
        for phase, peak in report.phase_peak_bytes.items():
            peaks[phase] = max(peaks.get(phase, 0), peak)

    def known(field: str) -> list[int]:
        return [value for report in reports if (value := getattr(report, field)) is not None]

    return {
        "phase_peak_bytes": peaks,
        "peak_bytes": max(peaks.values(), default=None),
        "peak_phase": max(peaks, key=peaks.__getitem__, default=None),
        "cap_bytes": min(known("cap_bytes"), default=None),
        "reserved_bytes": max(known("reserved_bytes"), default=None),
        "allocator_retries": max(known("allocator_retries"), default=None),
    }


def _speed(trial: Trial, reports: list[RankReport]) -> Config:
    seconds = reports[0].update_seconds
    speeds = [trial.tokens_per_update / update for update in seconds]
    losses = zip(*(report.losses for report in reports), strict=True)
    return {
        "tokens_per_s": statistics.median(speeds),
        "tokens_per_s_spread": statistics.stdev(speeds) if len(speeds) > 1 else None,
        "update_seconds": seconds,
        "extrapolated": trial.accumulation_run < trial.accumulation,
        "step_seconds": reports[0].step_seconds,
        "phase_seconds": max((report.phase_seconds for report in reports), key=lambda phases: sum(phases.values())),
        "losses": [None if None in update else statistics.fmean(update) for update in losses],
    }
