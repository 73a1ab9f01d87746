"""The answer in words, for the terminal and the page alike."""

import enum
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from autotune.knobs.families.optimizer import OPTIMIZER
from autotune.knobs.families.zero import ZERO_STAGE
from autotune.knobs.registry import describe, knobs_for_a_line
from autotune.knobs.steps import EXPORT_STEP
from autotune.report import next_steps
from autotune.report.baseline import baseline_name, describe_changes
from autotune.report.effects import describe_effects
from autotune.report.modelled import model_label, modelled_lines
from autotune.report.saving import save_warning
from autotune.report.shortfall import describe_closest, shortfall_of_run
from autotune.spec.deepspeed_keys import ZERO
from autotune.spec.notes import HasNotes, Note, NoteKind, notes_of
from autotune.spec.optimizer_config import optimizer_of
from autotune.spec.optimizers import change_of_algorithm
from autotune.spec.outcome import Best, Outcome
from autotune.spec.record import Record
from autotune.spec.setup import Setup
from autotune.spec.stop import TOLD_IN_SENTENCES
from autotune.spec.units import counted, format_size
from autotune.store.migrations import in_todays_words

CPU_WARNING = "Measured on CPU ranks. A CPU result does not carry over to a GPU: tune again on the GPUs you train on."
NOT_ALL_MODELLED = "but part of the job is not modelled"
_STATUS_NAMES = {
    "oom": "OOM",
    "host_oom": "host OOM",
    "slow": "stopped early as slow",
    "timeout": "timed out",
    "wrong": "trained wrongly",
    "nothing_fits": "nothing fits",
}


class Place(enum.Enum):
    """A place says where a page puts a section. The terminal prints them all, in their order."""

    FIRST = enum.auto()  # right under the headline
    NEXT_STEPS = enum.auto()  # before all figures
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
    return (
        f"{model_label(setup)} ({counted(setup.facts.parameters, 'parameter')}) on {setup.describe_devices()}, "
        f"{setup.precision}, sequence length {setup.seq_len}, global batch {setup.global_batch}"
    )


def status_name(status: str) -> str:
    """Writes the status of a trial or of a sweep's job for a reader."""
    return _STATUS_NAMES.get(status, status)


def describe_record(record: Record) -> str:
    """Says in one line what a trial measured, or why it did not train."""
    if not record.trained:
        phase = f"in {phase_name(record.peak_phase)}: " if record.out_of_memory and record.peak_phase else ""
        return f"{phase}{in_todays_words(str(record.reason))}"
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
    return Section("A wider search would do better (predicted)", lines, Place.TOP)


def phase_name(phase: str | None) -> str:
    """Writes a phase of training as a word."""
    return str(phase).replace("_", "-")


def part_name(part: str) -> str:
    """Writes a part of a step's time in words."""
    return "waiting for Python" if part == "issuing" else part.replace("_", " ")


def headline(outcome: Outcome) -> str:
    """Gives a run's answer in one line. A change of the optimizer's algorithm comes before all else."""
    best = outcome.best
    if not best and outcome.status == "nothing_fits":
        verdict = f"Nothing fits as modelled, {NOT_ALL_MODELLED}" if outcome.left_out else "Nothing fits"
        shortfall = shortfall_of_run(outcome)
        return f"{verdict}: {shortfall}" if shortfall else verdict
    if not best:
        return "No answer" if outcome.status == "failed" else "No answer yet"
    title = "Best config" if outcome.status == "ok" else "Best config so far"
    answer = f"{title}: {_speed(best)}, {_against_baseline(outcome, best)}"
    change = _change_of_algorithm(outcome, best)
    return f"{change.text} {answer}" if change else answer


def sections(outcome: Outcome, folder: Path | None = None) -> list[Section]:
    """Gives what stands under a run's headline. With the run's `folder`, files are named by their paths."""
    best, setup = outcome.best, outcome.setup
    found = [what_was_modelled(setup, outcome.left_out)] if setup else []
    found.append(Section(next_steps.TITLE, next_steps.after_a_run(outcome, folder), Place.NEXT_STEPS))
    if best and setup:
        found += _what_to_change(outcome, best, setup)
    elif outcome.closest:
        advice = [*outcome.advice, *next_steps.how_to_apply(outcome.remedies)] or [next_steps.NO_ADVICE]
        closest = [describe_closest(outcome.closest, setup), describe(outcome.closest.knobs)]
        found.append(Section("To make it fit (predicted)", advice, Place.NEXT_STEPS))
        found.append(Section("The closest config", closest, Place.TOP))
    else:
        found.append(Section("Last trial", _last_trial(outcome.trials), Place.TOP))
    found.append(wider_space(outcome))
    if setup:
        found.append(Section("Job", [describe_setup(setup)], Place.TERMINAL_ONLY))
    if best and setup:
        found += _evidence(outcome, best, setup)
    found.append(Section("Search", [_search(outcome)]))
    notes = other_notes(outcome)
    if setup and setup.on_cpu:
        notes.insert(0, CPU_WARNING)
    found.append(Section("Notes", notes))
    return without_empty(found)


def _what_to_change(outcome: Outcome, best: Best, setup: Setup) -> list[Section]:
    changes = describe_changes(best.knobs, outcome.baseline.knobs, setup) if outcome.baseline else []
    by_hand = [step for step in best.outside_config if step != EXPORT_STEP]  # the answer opens with that command
    on_saving = save_warning(best.estimate, setup) if best.estimate else None
    if setup.script and next_steps.keeps_the_command(outcome):
        by_hand = []
    return [
        Section(f"What changes from {_baseline_name(outcome)}", changes, Place.TOP),
        Section("To do it by hand" if setup.script else "Set outside the config", by_hand, Place.TOP),
        Section("Saving (predicted)", [on_saving] if on_saving else [], Place.TOP),
    ]


def _evidence(outcome: Outcome, best: Best, setup: Setup) -> list[Section]:
    return [
        Section("Memory", _memory(best, setup)),
        Section("Which knob matters", describe_effects(outcome.effects, best.peak_bytes or 0)),
        Section("The fastest trials for their memory", _front(outcome), Place.TERMINAL_ONLY),
        Section("Checks", _checks(outcome, best)),
    ]


def _last_trial(trials: list[Record]) -> list[str]:
    """Describes the last trial that failed for another cause than memory, or else the last of all."""
    tried = [record for record in trials if record.finished and (record.launched or record.status == "invalid")]
    if not tried:
        return []
    not_oom = [record for record in tried if not record.out_of_memory]
    last = not_oom[-1] if not_oom else tried[-1]
    lines = [describe(last.knobs), f"{status_name(last.status)}: {describe_record(last)}"]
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
    return baseline_name(outcome.setup, outcome.baseline.knobs if outcome.baseline else {})


def _against_baseline(outcome: Outcome, best: Best) -> str:
    baseline = outcome.baseline
    name = _baseline_name(outcome)
    gain = outcome.speed_up
    if baseline and baseline.knobs == best.knobs:
        return f"which is {name}: {why_the_baseline_stays(outcome, best)}"
    if gain:
        return f"{gain.ratio:.2f}x the speed of {name} (95% interval {gain.low:.2f} to {gain.high:.2f})"
    if not baseline:
        return f"where {name} was not run"
    if baseline.status == "ok" and baseline.speed and best.speed:
        return f"about {best.speed / baseline.speed:.2f}x the speed of {name} (not confirmed)"
    if baseline.out_of_memory:
        return f"where {name} runs out of memory"
    if baseline.status == "invalid":
        return f"where {name} cannot run"
    return f"where {name} did not train properly ({status_name(baseline.status)})"


def why_the_baseline_stays(outcome: Outcome, best: Best) -> str:
    """Says that nothing beat the baseline only where something else has been measured."""
    others = [record for record in outcome.trials if record.launched and record.number != best.number]
    if any(record.trained for record in others):
        return "nothing clearly beat it"
    return "no other config trained" if any(record.finished for record in others) else "no other config was measured"


def _memory(best: Best, setup: Setup) -> list[str]:
    peak = best.peak_bytes or 0
    line = f"each {setup.device_word}: peak {format_size(peak)} in {phase_name(best.peak_phase)}"
    if setup.memory_bytes and best.cap_bytes:
        line += f", limit {format_size(setup.memory_bytes)}, headroom {format_size(best.cap_bytes - peak)}"
    lines = [line]
    if best.reserved_bytes is not None:
        retries = counted(best.allocator_retries or 0, "allocator retry", "allocator retries")
        lines.append(f"reserved {format_size(best.reserved_bytes)}, {retries}")
    return [*lines, f"host RAM: peak {format_size(best.host_peak_bytes or 0)}"]


def _front(outcome: Outcome) -> list[str]:
    by_number = {record.number: record for record in outcome.trials}
    front = [by_number[number] for number in outcome.front]
    return [
        f"trial {record.number}: {describe_record(record)}, with {describe(knobs_for_a_line(record.knobs))}"
        for record in front
    ]


def _checks(outcome: Outcome, best: Best) -> list[str]:
    if best.confirmed:
        confirmed = "confirmed: it ran again with all of its gradient accumulation steps"
        if _gathered_its_weights(outcome, best):
            confirmed += ", and gathered its weights for saving"
    else:
        confirmed = "not confirmed"
        if best.fit_shown_at and best.accumulation and best.fit_shown_at < best.accumulation:
            confirmed += f": it ran with {best.fit_shown_at:,} of its {best.accumulation:,} gradient accumulation steps"
    lines = [confirmed, f"trains the same model: {best.same_model}"]
    if best.live.get("attention_kernel"):
        lines.append(f"attention kernel that ran: {best.live['attention_kernel']}")
    for record in outcome.trials:
        if record.status == "wrong":
            lines.append(f"trial {record.number} was rejected: {record.reason}")
    return lines


def _gathered_its_weights(outcome: Outcome, best: Best) -> bool:
    """Tells whether a confirming run of the winner gathered stage 3's shards, as saving does."""
    if ZERO_STAGE.of(best.knobs) != 3 or not best.ds_config[ZERO].get("stage3_gather_16bit_weights_on_model_save"):
        return False
    runs = [run for run in outcome.confirmation if run.purpose == "confirm" and run.knobs == best.knobs]
    return any(run.status == "ok" and "save" in run.phase_peak_bytes for run in runs)


def _search(outcome: Outcome) -> str:
    ending = in_todays_words(outcome.reason)
    if not TOLD_IN_SENTENCES.intersection(outcome.stop_causes):
        ending = f"The search ended because {ending}."
    launched = Counter(record.status for record in outcome.trials if record.launched)
    if not launched:
        return ending
    by_status = ", ".join(f"{count} {status_name(status)}" for status, count in launched.items())
    counts = f"{counted(launched.total(), 'trial')} ran ({by_status})"
    ruled_out = len(outcome.trials) - launched.total()
    if ruled_out:
        counts += f", and {counted(ruled_out, 'config was', 'configs were')} ruled out without a trial"
    return f"{counts}. {ending}"
