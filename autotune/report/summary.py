"""The answer in words, for the terminal and the page alike."""

import enum
from collections import Counter
from dataclasses import dataclass

from autotune.knobs.families.optimizer import OPTIMIZER
from autotune.knobs.families.zero import ZERO_STAGE
from autotune.knobs.registry import KNOBS, describe, show_value
from autotune.report.modelled import model_label, modelled_lines
from autotune.report.saving import save_warning
from autotune.spec.data import Candidate, Value
from autotune.spec.deepspeed_keys import ZERO
from autotune.spec.notes import HasNotes, Note, NoteKind, notes_of
from autotune.spec.optimizer_config import optimizer_of
from autotune.spec.optimizers import change_of_algorithm
from autotune.spec.outcome import Best, Closest, Effect, Outcome
from autotune.spec.record import Record
from autotune.spec.setup import Setup
from autotune.spec.stop import TOLD_IN_SENTENCES
from autotune.spec.units import format_size

CPU_WARNING = "Measured on CPU ranks. A CPU result does not carry over to a GPU: tune again on the GPUs you train on."
NOT_ALL_MODELLED = "but part of the job is not modelled"
_MIN_MEMORY_EFFECT = 0.01  # a share of the winner's peak; a smaller difference is not worth a reader's attention


class Place(enum.Enum):
    """A place says where a page puts a section. The terminal prints them all, in their order."""

    FIRST = enum.auto()  # right under the headline
    TOP = enum.auto()  # it is part of the answer
    BELOW = enum.auto()  # under the charts and the table
    TERMINAL_ONLY = enum.auto()  # the page shows the same in its heading, a chart or the table


@dataclass(frozen=True)
class Section:
    """A section is a few lines of an answer under a title."""

    title: str
    lines: list[str]
    place: Place = Place.BELOW


def without_empty(sections: list[Section]) -> list[Section]:
    """Leaves out the sections that have nothing to say."""
    return [section for section in sections if section.lines]


def what_was_modelled(setup: Setup, left_out: list[str]) -> Section:
    """Gives the section that every answer starts with."""
    return Section("Modelled", modelled_lines(setup, left_out), Place.FIRST)


def describe_setup(setup: Setup) -> str:
    """Says in one line what is trained, and on what."""
    ranks = setup.dims.ranks
    if not setup.on_cpu:
        devices = f"{ranks} x {setup.hardware.name}"
    elif ranks > 1:
        devices = f"{ranks} CPU ranks"
    else:
        devices = f"{ranks} CPU rank"
    return (
        f"{model_label(setup)} ({setup.facts.parameters:,} parameters) on {devices}, {setup.precision}, "
        f"sequence length {setup.seq_len}, global batch {setup.global_batch}"
    )


def describe_record(record: Record) -> str:
    """Says in one line what a trial measured, or why it did not train."""
    if not record.trained:
        phase = f"in {phase_name(record.peak_phase)}: " if record.out_of_memory and record.peak_phase else ""
        return f"{phase}{record.reason}"
    if record.purpose == "check":
        return f"loss from {record.losses[0]:.3f} to {record.losses[-1]:.3f}"
    return f"{_speed(record)}, peak {format_size(record.peak_bytes or 0)}"


def _speed(record: Record) -> str:
    text = f"{record.speed:,.0f} tokens/s"
    if record.extrapolated:
        text += " (extrapolated)"
    return text


def other_notes(answer: HasNotes) -> list[str]:
    """Gives an answer's notes, without those that stand in its headline or right under it."""
    shown_above = (NoteKind.OTHER_ALGORITHM, NoteKind.WIDER_SPACE, NoteKind.COMPARISON)
    return [note.text for note in notes_of(answer) if note.kind not in shown_above]


def wider_space(answer: HasNotes) -> Section:
    """Gives the section on what the space `wide` would bring, which comes before the job's own figures."""
    lines = [note.text for note in notes_of(answer) if note.kind is NoteKind.WIDER_SPACE]
    return Section("Beyond this space (predicted)", lines, Place.TOP)


def phase_name(phase: str | None) -> str:
    """Writes a phase of training as a word."""
    return str(phase).replace("_", "-")


def headline(outcome: Outcome) -> str:
    """Gives a run's answer in one line. A change of the optimizer's algorithm comes before all else."""
    best = outcome.best
    if not best and outcome.status == "nothing_fits" and outcome.left_out:
        return f"Nothing fits as modelled, {NOT_ALL_MODELLED}"
    if not best:
        return {"nothing_fits": "Nothing fits", "failed": "No answer"}.get(outcome.status, "No answer yet")
    title = "Best config" if outcome.status == "ok" else "Best config so far"
    answer = f"{title}: {_speed(best)}, {_against_baseline(outcome, best)}"
    change = _change_of_algorithm(outcome, best)
    return f"{change.text} {answer}" if change else answer


def sections(outcome: Outcome) -> list[Section]:
    """Gives what stands under a run's headline."""
    setup = outcome.setup
    found = [wider_space(outcome)]
    if setup:
        found.insert(0, what_was_modelled(setup, outcome.left_out))
        found.append(Section("Job", [describe_setup(setup)], Place.TERMINAL_ONLY))
    if outcome.best and setup:
        found += _about_the_winner(outcome, outcome.best, setup)
    elif outcome.closest:
        found.append(Section("The closest", _closest(outcome.closest), Place.TOP))
        found.append(Section("What would fit (predicted)", outcome.advice, Place.TOP))
    else:
        found.append(Section("Last trial", _last_trial(outcome.trials), Place.TOP))
    found.append(Section("Search", [_search(outcome)]))
    notes = other_notes(outcome)
    if setup and setup.on_cpu:
        notes.insert(0, CPU_WARNING)
    found.append(Section("Notes", notes))
    return without_empty(found)


def _about_the_winner(outcome: Outcome, best: Best, setup: Setup) -> list[Section]:
    baseline_knobs = outcome.baseline.knobs if outcome.baseline else {}
    on_saving = save_warning(best.estimate, setup) if best.estimate else None
    effects = [describe_effect(effect, best.peak_bytes or 0) for effect in outcome.effects]
    return [
        Section("Memory", _memory(best, setup)),
        Section("Saving (predicted)", [on_saving] if on_saving else [], Place.TOP),
        Section("Changed", describe_changes(best.knobs, baseline_knobs), Place.TOP),
        Section("Set outside the config", best.outside_config, Place.TOP),
        Section("Which knob matters", effects),
        Section("Speed against memory", _front(outcome), Place.TERMINAL_ONLY),
        Section("Checks", _checks(outcome, best)),
    ]


def _last_trial(trials: list[Record]) -> list[str]:
    """Describes the last trial that failed for another cause than memory, or else the last of all."""
    tried = [record for record in trials if record.finished and (record.launched or record.status == "invalid")]
    if not tried:
        return []
    not_oom = [record for record in tried if not record.out_of_memory]
    last = not_oom[-1] if not_oom else tried[-1]
    lines = [describe(last.knobs), f"{last.status}: {describe_record(last)}"]
    if last.log:
        lines.append(f"log: {last.log}")
    return lines


def _change_of_algorithm(outcome: Outcome, best: Best) -> Note | None:
    baseline_optimizer = None
    if outcome.baseline:
        baseline_optimizer = outcome.baseline.knobs.get(OPTIMIZER.name)
    elif outcome.setup:
        baseline_optimizer = optimizer_of(outcome.setup.base)
    return change_of_algorithm(best.knobs.get(OPTIMIZER.name, baseline_optimizer), baseline_optimizer)


def _baseline_name(outcome: Outcome) -> str:
    has_stock_base = outcome.setup and outcome.setup.base_is_stock
    has_other_stage = outcome.baseline and ZERO_STAGE.of(outcome.baseline.knobs) != 3
    return "the stock ZeRO-3 config" if has_stock_base and not has_other_stage else "your config"


def _against_baseline(outcome: Outcome, best: Best) -> str:
    baseline = outcome.baseline
    name = _baseline_name(outcome)
    gain = outcome.speed_up
    if baseline and baseline.knobs == best.knobs:
        return f"which is {name}: {why_the_baseline_stays(outcome, best)}"
    if gain:
        return f"{gain.ratio:.2f}x the speed of {name} (95% interval {gain.low:.2f} to {gain.high:.2f})"
    if not baseline:
        return f"where {name} did not train properly (not run)"
    if baseline.status == "ok" and baseline.speed and best.speed:
        return f"about {best.speed / baseline.speed:.2f}x the speed of {name} (not confirmed)"
    if baseline.out_of_memory:
        return f"where {name} runs out of memory"
    if baseline.status == "invalid":
        return f"where {name} cannot run"
    return f"where {name} did not train properly ({baseline.status})"


def why_the_baseline_stays(outcome: Outcome, best: Best) -> str:
    """Says that nothing beat the baseline only where something else has been measured."""
    others = [record for record in outcome.trials if record.launched and record.number != best.number]
    if any(record.trained for record in others):
        return "nothing clearly beat it"
    return "no other config trained" if any(record.finished for record in others) else "no other config was measured"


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
    """Gives a line for each knob that differs. One that newly applies, and is off, is no change."""
    lines = []
    for name, value in knobs.items():
        if name not in before:
            if not _is_off(name, value):
                lines.append(f"{name}: {show_value(value)}")
        elif value != before[name]:
            lines.append(f"{name}: {show_value(before[name])} -> {show_value(value)}")
    return lines or ["nothing"]


def _is_off(name: str, value: Value) -> bool:
    if value is False:
        return True
    return name in KNOBS and value == KNOBS[name].off_value


def describe_effect(effect: Effect, peak_bytes: int) -> str:
    """Says in one line what a knob's value gains and costs against another."""
    against = show_value(effect.against)
    if not effect.other_fits:
        against += ", which does not fit"
    speed = describe_speed_ratio(effect)
    memory = describe_extra_memory(effect, peak_bytes)
    return f"{effect.knob}={show_value(effect.value)} against {against}: {speed}, {memory} ({effect.basis})"


def describe_speed_ratio(effect: Effect) -> str:
    """Says what a knob's value does to the speed."""
    return f"{effect.speed_ratio:.2f}x the speed" if effect.is_clear else "no clear effect on speed"


def describe_extra_memory(effect: Effect, peak_bytes: int) -> str:
    """Says what a knob's value does to the peak."""
    if abs(effect.extra_bytes) < _MIN_MEMORY_EFFECT * peak_bytes:
        return "the same memory"
    direction = "more" if effect.extra_bytes > 0 else "less"
    return f"{format_size(abs(effect.extra_bytes))} {direction} memory"


def _front(outcome: Outcome) -> list[str]:
    records = {record.number: record for record in outcome.trials}
    return [f"trial {number}: {describe_record(records[number])}" for number in outcome.front]


def _checks(outcome: Outcome, best: Best) -> list[str]:
    if best.confirmed:
        confirmed = "confirmed: it ran again at the real accumulation count"
        if _gathered_its_weights(outcome, best):
            confirmed += ", and gathered its weights for saving"
    else:
        confirmed = "not confirmed"
        if best.fit_shown_at and best.accumulation and best.fit_shown_at < best.accumulation:
            confirmed += (
                f": its fit was shown at {best.fit_shown_at:,} of an update's {best.accumulation:,} micro steps"
            )
    lines = [confirmed, f"same model: {best.same_model}"]
    if best.live.get("attention_kernel"):
        lines.append(f"attention kernel that ran: {best.live['attention_kernel']}")
    for record in outcome.trials:
        if record.status == "wrong":
            lines.append(f"trial {record.number} cannot win: {record.reason}")
    return lines


def _gathered_its_weights(outcome: Outcome, best: Best) -> bool:
    """Tells whether a confirming run of the winner gathered stage 3's shards, as saving does."""
    if ZERO_STAGE.of(best.knobs) != 3 or not best.ds_config[ZERO].get("stage3_gather_16bit_weights_on_model_save"):
        return False
    runs = [run for run in outcome.confirmation if run.purpose == "confirm" and run.knobs == best.knobs]
    return any(run.status == "ok" and "save" in run.phase_peak_bytes for run in runs)


def _closest(closest: Closest) -> list[str]:
    needs = f"trial {closest.number} needs about {format_size(closest.needed_bytes)} of {closest.where} memory"
    if not closest.missed_by_bytes:
        return [f"{needs}, which should have fitted: fragmentation took the rest", describe(closest.knobs)]
    return [f"{needs}, and misses by {format_size(closest.missed_by_bytes)}", describe(closest.knobs)]


def _search(outcome: Outcome) -> str:
    if TOLD_IN_SENTENCES.intersection(outcome.stop_causes):
        ending = outcome.reason
    else:
        ending = f"It ended because {outcome.reason}."
    launched = Counter(record.status for record in outcome.trials if record.launched)
    if not launched:
        return ending
    by_status = ", ".join(f"{count} {status}" for status, count in launched.items())
    counts = f"{launched.total()} trials ({by_status})"
    ruled_out = len(outcome.trials) - launched.total()
    if ruled_out:
        counts += f", and {ruled_out} candidates ruled out without one"
    return f"{counts}. {ending}"
