"""Folds the ranks' reports into a trial's record, or into the reply to a survey or a measurement."""

import statistics
from collections.abc import Iterable
from typing import Any

from autotune.knobs.families.batch import MICRO_BATCH
from autotune.knobs.registry import knobs_in
from autotune.launch.failures import TrialEnd
from autotune.launch.node_state import NodeState, ranks_of
from autotune.spec.data import Config, Phase
from autotune.spec.rates import RatesReply
from autotune.spec.record import OUT_OF_MEMORY, RankReport, Record
from autotune.spec.survey import SurveyReply
from autotune.spec.trial import Trial
from autotune.spec.units import format_size


def make_record(number: int, trial: Trial, nodes: list[NodeState], end: TrialEnd, **fields: Any) -> Record:
    """Gives the record of a trial that was launched. One whose ranks ended well may still be judged otherwise."""
    reports = _reports_of(nodes)
    values: Config = {"host_peak_bytes": max((node.host_peak_bytes for node in nodes), default=None)}
    if reports:
        values |= _memory(reports)
        values |= reports[0].model_dump(include={"live", "environment", "versions"})
        values["updates_done"] = min(len(report.losses) for report in reports)
        values["training_seconds"] = max(report.training_seconds for report in reports)
    if end.status == "ok":
        end = _judge_peak(values["peak_bytes"], values["cap_bytes"])
    if end.status == "ok":
        values |= _speed(trial, reports)
        end = _judge_training(trial, reports, values["losses"])
    if end.status in ("wrong", "invalid"):
        values["tokens_per_s"] = None
    if end.status in OUT_OF_MEMORY and end.phase:
        values["peak_phase"] = end.phase
    if end.rank is not None:
        values["log"] = f"trials/{number:04}/rank{end.rank}.log"
    values |= fields | trial.record_fields()
    return Record(number=number, status=end.status, reason=end.reason, failed_at=end.failed_at, **values)


def make_survey_reply(nodes: list[NodeState], end: TrialEnd) -> SurveyReply:
    """Gives the reply to a survey. All ranks see the same, so the first that has reported speaks for them."""
    reports = _reports_of(nodes)
    survey = reports[0].survey if reports else None
    return SurveyReply(status=end.status, survey=survey, reason=end.reason, failed_rank=end.rank)


def make_rates_reply(nodes: list[NodeState], end: TrialEnd) -> RatesReply:
    """Gives the reply to a measurement. Every rank has the slowest rank's rates."""
    return RatesReply(rates=_reports_of(nodes)[0].rates) if end.status == "ok" else RatesReply(reason=end.reason)


def _reports_of(nodes: list[NodeState]) -> list[RankReport]:
    return [rank.report for rank in ranks_of(nodes) if rank.report]


def _judge_peak(peak: int, cap: int | None) -> TrialEnd:
    """The cap sinks once the kernels are loaded, by which time the peak of start-up has passed."""
    if cap and peak > cap:
        return TrialEnd("oom", f"its peak of {format_size(peak)} is over the cap of {format_size(cap)}", rank=0)
    return TrialEnd("ok")


def _judge_training(trial: Trial, reports: list[RankReport], losses: list[float | None]) -> TrialEnd:
    unapplied = _knob_without_a_patch(trial, reports[0].live)
    if unapplied:
        return TrialEnd("invalid", f"{unapplied} did not take effect: no ModelPatch applies it to this model", rank=0)
    if None in losses:
        return TrialEnd("wrong", "its loss is not finite", rank=0)
    if any(report.weights_changed is False for report in reports):
        return TrialEnd("wrong", "its weights did not change", rank=0)
    timed = reports[0].update_seconds
    best_seconds = trial.length.best_seconds
    if best_seconds and trial.length.is_too_slow(timed):
        return TrialEnd("slow", f"a step took {min(timed) / best_seconds:.2f} times as long as with the best config")
    return TrialEnd("ok")


def _knob_without_a_patch(trial: Trial, live: Config) -> str | None:
    """Names a knob that is neither in the config nor was read back from the model, and so was never applied."""
    if MICRO_BATCH.name not in live:  # nothing is read back from a script that calls its model and not its engine
        return None
    for knob in knobs_in(trial.knobs):
        is_off = trial.knobs[knob.name] == knob.off_value
        if not knob.key and not is_off and knob.name not in live:
            return knob.name
    return None


def _memory(reports: list[RankReport]) -> Config:
    """Gives the record's figures of memory, each from the rank where it is worst."""
    peaks: dict[Phase, int] = {}
    for report in reports:
        for phase, peak in report.phase_peak_bytes.items():
            peaks[phase] = max(peaks.get(phase, 0), peak)
    return {
        "phase_peak_bytes": peaks,
        "peak_bytes": max(peaks.values(), default=None),
        "peak_phase": max(peaks, key=lambda phase: peaks[phase], default=None),
        "cap_bytes": min(_known(report.cap_bytes for report in reports), default=None),
        "reserved_bytes": max(_known(report.reserved_bytes for report in reports), default=None),
        "allocator_retries": max(_known(report.allocator_retries for report in reports), default=None),
    }


def _known(values: Iterable[int | None]) -> list[int]:
    return [value for value in values if value is not None]


def _speed(trial: Trial, reports: list[RankReport]) -> Config:
    update_seconds = reports[0].update_seconds  # every rank has the slowest rank's
    speeds = [trial.tokens_per_update / seconds for seconds in update_seconds]
    slowest = max(reports, key=lambda report: sum(report.phase_seconds.values()))
    return {
        "tokens_per_s": statistics.median(speeds),
        "tokens_per_s_spread": statistics.stdev(speeds) if len(speeds) > 1 else None,
        "update_seconds": update_seconds,
        "extrapolated": trial.micro_steps_left_out > 0,
        "step_seconds": reports[0].step_seconds,
        "phase_seconds": slowest.phase_seconds,
        "losses": _mean_losses(reports),
        "gradient_norms": reports[0].gradient_norms,  # every rank has those of the whole model
        "head_gradient_norms": reports[0].head_gradient_norms,
    }


def _mean_losses(reports: list[RankReport]) -> list[float | None]:
    """Gives each update's mean loss over the ranks, or None where one of theirs was not finite."""
    updates = zip(*(report.losses for report in reports), strict=True)
    return [None if None in losses else statistics.fmean(losses) for losses in updates]
