"""The answer in words, for the terminal and the page alike."""

from collections import Counter
from dataclasses import dataclass

from autotune.spec.data import Candidate, Value
from autotune.spec.knobs import describe, show_value
from autotune.spec.optimizer_block import optimizer_of
from autotune.spec.optimizers import OTHER_ALGORITHM, change_of_algorithm
from autotune.spec.outcome import Best, Closest, Effect, Outcome
from autotune.spec.record import Record
from autotune.spec.setup import Setup
from autotune.spec.units import format_size

CPU_WARNING = "Measured on CPU ranks. A CPU result does not carry over to a GPU: tune again on the GPUs you train on."
_LEAST_MEMORY_EFFECT = 0.01  # of the winner's peak


@dataclass(frozen=True)
class Section:
    title: str
    lines: list[str]


def describe_setup(setup: Setup) -> str:
    devices = (
        f"{setup.gpus} CPU rank{'s' * (setup.gpus > 1)}" if setup.on_cpu else f"{setup.gpus} x {setup.hardware.name}"
    )
    return (
        f"{setup.model_name} ({setup.facts.parameters:,} parameters) on {devices}, {setup.precision}, "
        f"sequence length {setup.seq_len}, global batch {setup.global_batch}"
    )


def describe_record(record: Record) -> str:
    if not record.trained:
        phase = f"in {phase_name(record.peak_phase)}: " if record.out_of_memory and record.peak_phase else ""
        return f"{phase}{record.reason}"
    if record.purpose == "check":
        return f"loss from {record.losses[0]:.3f} to {record.losses[-1]:.3f}"
    speed = f"{record.tokens_per_s:,.0f} tokens/s{' (extrapolated)' * record.extrapolated}"
    return f"{speed}, peak {format_size(record.peak_bytes or 0)}"


def other_notes(notes: list[str]) -> list[str]:
    """Than the one that a headline begins with."""
    return [note for note in notes if not note.startswith(OTHER_ALGORITHM)]


def phase_name(phase: str | None) -> str:
    return str(phase).replace("_", "-")


def headline(outcome: Outcome) -> str:
    if outcome.best:
        so_far = "" if outcome.status == "ok" else " so far"
        speed = f"{outcome.best.tokens_per_s:,.0f} tokens/s{' (extrapolated)' * outcome.best.extrapolated}"
        best = f"Best config{so_far}: {speed}, {_against_baseline(outcome, outcome.best)}"
        return f"{change} {best}" if (change := _change_of_algorithm(outcome, outcome.best)) else best
    return {"nothing_fits": "Nothing fits", "failed": "No answer"}.get(outcome.status, "No answer yet")


def sections(outcome: Outcome) -> list[Section]:
    best, setup = outcome.best, outcome.setup
    found = [Section("Job", [describe_setup(setup)] if setup else [])]
    if best and setup:
        found += [
            Section("Memory", _memory(best, setup)),
            Section("Changed", describe_changes(best.knobs, outcome.baseline.knobs if outcome.baseline else {})),
            Section("Set outside the config", best.outside_config),
            Section(
                "Which knob matters", [describe_effect(effect, best.peak_bytes or 0) for effect in outcome.effects]
            ),
            Section("Speed against memory", _front(outcome)),
            Section("Checks", _checks(outcome, best)),
        ]
    elif outcome.closest:
        found += [
            Section("The closest", _closest(outcome.closest)),
            Section("What would fit (predicted)", outcome.advice),
        ]
    elif failed := [
        record for record in outcome.trials if record.finished and (record.launched or record.status == "invalid")
    ]:
        last = ([record for record in failed if not record.out_of_memory] or failed)[-1]
        log = [f"log: {last.log}"] if last.log else []
        found.append(Section("Last trial", [describe(last.knobs), f"{last.status}: {describe_record(last)}", *log]))
    found += [
        Section("Search", [_search(outcome)]),
        Section("Notes", [CPU_WARNING] * bool(setup and setup.on_cpu) + other_notes(outcome.notes)),
    ]
    return [section for section in found if section.lines]


def _change_of_algorithm(outcome: Outcome, best: Best) -> str | None:
    if outcome.baseline:
        today = outcome.baseline.knobs.get("optimizer")
    else:
        today = optimizer_of(outcome.setup.base) if outcome.setup else None
    return change_of_algorithm(best.knobs.get("optimizer", today), today)


def _against_baseline(outcome: Outcome, best: Best) -> str:
    baseline = outcome.baseline
    is_stock = outcome.setup and outcome.setup.base_is_stock and (not baseline or baseline.knobs["zero_stage"] == 3)
    name = "the stock ZeRO-3 config" if is_stock else "your config"
    if baseline and baseline.knobs == best.knobs:
        return f"which is {name}: nothing clearly beat it"
    if gain := outcome.speed_up:
        return f"{gain.ratio:.2f}x the speed of {name} (95% interval {gain.low:.2f} to {gain.high:.2f})"
    if baseline and baseline.status == "ok" and baseline.tokens_per_s and best.tokens_per_s:
        return f"about {best.tokens_per_s / baseline.tokens_per_s:.2f}x the speed of {name} (not confirmed)"
    if baseline and baseline.out_of_memory:
        return f"where {name} runs out of memory"
    if baseline and baseline.status == "invalid":
        return f"where {name} cannot run"
    return f"where {name} did not train properly ({baseline.status if baseline else 'not run'})"


def _memory(best: Best, setup: Setup) -> list[str]:
    peak = best.peak_bytes or 0
    line = f"peak {format_size(peak)} in {phase_name(best.peak_phase)}"
    if setup.memory_bytes and best.cap_bytes:
        line += f", limit {format_size(setup.memory_bytes)}, headroom {format_size(best.cap_bytes - peak)}"
    lines = [line]
    if best.reserved_bytes is not None:
        lines.append(f"reserved {format_size(best.reserved_bytes)}, {best.allocator_retries} allocator retries")
    return [*lines, f"host {format_size(best.host_peak_bytes or 0)}"]


def describe_changes(knobs: Candidate, before: Candidate) -> list[str]:
    return [
        f"{name}: {show_value(before[name]) + ' -> ' if name in before else ''}{show_value(value)}"
        for name, value in knobs.items()
        if before.get(name) != value and (name in before or not _is_off(value))
    ] or ["nothing"]


def _is_off(value: Value) -> bool:
    return value is False or value == "none"


def describe_effect(effect: Effect, peak_bytes: int) -> str:
    speed = f"{effect.speed_ratio:.2f}x the speed" if effect.is_clear else "no clear effect on speed"
    memory = describe_extra_memory(effect, peak_bytes)
    against = show_value(effect.against) + ", which does not fit" * (not effect.other_fits)
    return f"{effect.knob}={show_value(effect.value)} against {against}: {speed}, {memory} ({effect.basis})"


def describe_extra_memory(effect: Effect, peak_bytes: int) -> str:
    if abs(effect.extra_bytes) < _LEAST_MEMORY_EFFECT * peak_bytes:
        return "the same memory"
    return f"{format_size(abs(effect.extra_bytes))} {'more' if effect.extra_bytes > 0 else 'less'} memory"


def _front(outcome: Outcome) -> list[str]:
    records = {record.number: record for record in outcome.trials}
    return [f"trial {number}: {describe_record(records[number])}" for number in outcome.front]


def _checks(outcome: Outcome, best: Best) -> list[str]:
    runs = [
        run
        for run in outcome.confirmation
        if run.purpose == "confirm" and run.status == "ok" and run.knobs == best.knobs
    ]
    saved = ", and gathered its weights for saving" * any(
        "save" in run.phase_peak_bytes
        and best.ds_config["zero_optimization"].get("stage3_gather_16bit_weights_on_model_save")
        for run in runs
        if run.knobs["zero_stage"] == 3
    )
    confirmed = f"confirmed: it ran again at the real accumulation count{saved}" if best.confirmed else "not confirmed"
    wrong = [
        f"trial {record.number} cannot win: {record.reason}" for record in outcome.trials if record.status == "wrong"
    ]
    kernel = (
        [f"attention kernel that ran: {best.live['attention_kernel']}"] if best.live.get("attention_kernel") else []
    )
    return [confirmed, f"same model: {best.same_model}", *kernel, *wrong]


def _closest(closest: Closest) -> list[str]:
    needs = f"trial {closest.number} needs about {format_size(closest.needed_bytes)} of {closest.where} memory"
    if not closest.missed_by_bytes:
        return [f"{needs}, which should have fitted: fragmentation took the rest", describe(closest.knobs)]
    return [f"{needs}, and misses by {format_size(closest.missed_by_bytes)}", describe(closest.knobs)]


def _search(outcome: Outcome) -> str:
    launched = Counter(record.status for record in outcome.trials if record.launched)
    counts = f"{launched.total()} trials ({', '.join(f'{count} {status}' for status, count in launched.items())})"
    if ruled_out := len(outcome.trials) - launched.total():
        counts += f", and {ruled_out} candidates ruled out without one"
    ending = outcome.reason if outcome.reason[:1].isupper() else f"It ended because {outcome.reason}."
    return f"{counts}. {ending}" if launched else ending
