"""`estimate`'s and `plan`'s answers in words."""

from pathlib import Path

from autotune.knobs.registry import describe
from autotune.predict.fit import TIGHT_SHARE
from autotune.report import next_steps, ranges
from autotune.report.baseline import baseline_name, describe_changes
from autotune.report.comparison import comparison_headline, comparison_sections
from autotune.report.effects import describe_effects
from autotune.report.host_memory import host_lines
from autotune.report.shortfall import shortfall_of_plan
from autotune.report.summary import (
    NOT_ALL_MODELLED,
    Place,
    Section,
    describe_setup,
    other_notes,
    part_name,
    phase_name,
    what_was_modelled,
    wider_space,
    without_empty,
)
from autotune.spec.estimate import CATEGORY_NAMES
from autotune.spec.notes import HasNotes, NoteKind, notes_of
from autotune.spec.prediction import EstimateAnswer, PlanAnswer, Prediction
from autotune.spec.setup import Setup
from autotune.spec.units import counted, format_plain, format_size

NOT_MEASURED = "Nothing was measured: memory is from a dry run, and speed is a prediction. `autotune run` measures."
_ONLY_TRAINING_STEPS = "Hours and cost count full sequences, without padding, start-up, evaluation or saving."
_MAX_PARTS_IN_A_LINE = 4  # the largest few explain a peak or a step, and more would not be read


def estimate_headline(answer: EstimateAnswer) -> str:
    """Says whether the config should fit, and how much memory it needs."""
    return f"{_warning(answer)}{_verdict(answer)}: {_what_decides(answer, answer.setup)}"


def _verdict(answer: EstimateAnswer) -> str:
    """What is left out may take memory or save it, so it casts doubt on either verdict."""
    if answer.left_out:
        verdict = {True: "May fit", False: "Too large as modelled", None: "Estimate"}[answer.fits]
        if answer.tight:
            verdict += ", tightly" if answer.fits else ", by a little"
        return f"{verdict}, {NOT_ALL_MODELLED}"
    verdict = {True: "Should fit", False: "Does not fit", None: "Estimate"}[answer.fits]
    if answer.tight:
        verdict += ", but it is tight" if answer.fits else ", though it is close"
    return verdict


def _what_decides(prediction: Prediction, setup: Setup) -> str:
    """Gives the memory that the verdict rests on. The host's comes first where the host is the fuller."""
    device, host_load = _memory(prediction, setup), _host_load(prediction, setup)
    if host_load <= TIGHT_SHARE:
        return device
    if host_load > _device_load(prediction, setup):
        return f"{_host_memory(prediction, setup)}. Each {setup.device_word}: {device}"
    return f"{device}. And {_host_memory(prediction, setup)}"


def _host_load(prediction: Prediction, setup: Setup) -> float:
    return prediction.host_peak_bytes / setup.host_memory_bytes if setup.host_memory_bytes else 0.0


def _device_load(prediction: Prediction, setup: Setup) -> float:
    """A stored plan is judged by its own allowance, which may be that of an earlier release."""
    return (prediction.peak_bytes + prediction.allowance_bytes) / setup.memory_bytes if setup.memory_bytes else 0.0


def _host_memory(prediction: Prediction, setup: Setup) -> str:
    limit = format_size(setup.host_memory_bytes or 0)
    training = prediction.without_save().host_peak_bytes
    needs = f"{format_size(prediction.host_peak_bytes)} per node"
    if prediction.host_peak_phase == "save":
        needs += f" to save a checkpoint and {format_size(training)} to train"
    return f"the host needs {needs}, limit {limit}{_excess(prediction.host_peak_bytes, setup.host_memory_bytes)}"


def _excess(needed: int, limit: int | None) -> str:
    return f", {format_size(needed - limit)} too much" if limit and needed > limit else ""


def estimate_sections(answer: EstimateAnswer) -> list[Section]:
    """Gives what stands under an estimate's headline."""
    setup = answer.setup
    base = "your script's config" if setup.script else baseline_name(setup, answer.knobs)
    trainable = counted(answer.trainable_parameters, "trainable parameter")
    job = [describe_setup(setup), trainable, f"{base}: {describe(answer.knobs)}"]
    sections = [
        what_was_modelled(setup, answer.left_out),
        Section(next_steps.TITLE, next_steps.after_an_estimate(answer)),
        Section(_advice_title(answer), _advice(answer, is_needed=answer.fits is False)),
        wider_space(answer),
        Section("Job", job),
        Section("The peak is made of", _made_of(answer)),
        Section("Peaks", _peaks(answer)),
        Section("The host", host_lines(answer, setup)),
        Section(f"Predicted speed on {setup.card.name}", _speed(answer)),
        Section("Predicted time and cost", ranges.time_and_cost(answer, answer.tokens, answer.price)),
        Section("Notes", [*_notes(setup), *_on_caveats([answer]), *_on_cost(answer), *other_notes(answer)]),
    ]
    return without_empty(sections)


def _advice(answer: EstimateAnswer | PlanAnswer, is_needed: bool) -> list[str]:
    if is_needed and not answer.advice:
        return [next_steps.NO_ADVICE]
    return [*answer.advice, *next_steps.how_to_apply(answer.remedies)]


def _advice_title(prediction: Prediction) -> str:
    if prediction.fits is False:
        return "To make it fit"
    return "To gain room" if prediction.tight else "To need less memory"


def _peaks(answer: EstimateAnswer) -> list[str]:
    phases = [f"{phase_name(phase)}: {format_size(peak)}" for phase, peak in answer.phase_peak_bytes.items()]
    if not answer.reserved_bytes:
        return phases
    reserved = (
        f"reserved: {format_size(answer.reserved_bytes)} on a GPU with room to spare. "
        "A run does not need all that: under a limit, the allocator gives back what it has cached"
    )
    return [*phases, reserved]


def _speed(answer: EstimateAnswer) -> list[str]:
    work = answer.work
    parts = [(part, seconds) for part, seconds in answer.predicted_seconds.items() if seconds]
    longest_first = sorted(parts, key=lambda item: -item[1])
    step = ranges.with_range(answer.predicted_step_seconds, answer, " s per optimizer step")
    shares = [f"{part_name(part)} {seconds / answer.step_seconds:.0%}" for part, seconds in longest_first]
    return [
        f"{step}, {ranges.speed(answer)}",
        ", ".join(shares[:_MAX_PARTS_IN_A_LINE]),
        f"per rank and step: {format_plain(work.flops / 1e12, 3)} TFLOP, "
        f"{format_size(work.bytes_moved + work.matmul_bytes)} of memory traffic, "
        f"{format_size(work.collective_bytes)} in {counted(work.collectives, 'collective')}, "
        f"{format_size(work.host_transfer_bytes)} to and from the host",
    ]


def plan_headline(answer: PlanAnswer) -> str:
    """Says what the plan found."""
    doubt = f", {NOT_ALL_MODELLED}" if answer.left_out else ""
    return f"{_warning(answer)}{_what_was_found(answer)}{doubt}{_on_the_closest(answer)} (predicted, not measured)"


def _what_was_found(answer: PlanAnswer) -> str:
    if answer.comparison:
        return comparison_headline(answer)
    if not answer.shortlist:
        return "Nothing fits as modelled" if answer.left_out else "Nothing should fit"
    fit = "may fit" if answer.left_out else "should fit"
    found = {
        "gpus": f"The fewest {answer.setup.device_word}s that {fit}: {answer.gpus}",
        "seq_len": f"The longest sequence that {fit}: {answer.seq_len}",
        None: f"Configs that {fit}",
    }
    return found[answer.find]


def _on_the_closest(answer: PlanAnswer) -> str:
    shortfall = shortfall_of_plan(answer)
    if not shortfall:
        return ""
    return f": on {answer.setup.describe_devices()}, {shortfall}"


def plan_sections(answer: PlanAnswer, folder: Path | None = None) -> list[Section]:
    """Gives what stands under a plan's headline. With the plan's `folder`, files are named by their paths."""
    setup = answer.setup
    sections = [what_was_modelled(setup, answer.left_out)]
    sections.append(Section(next_steps.TITLE, next_steps.after_a_plan(answer, folder), Place.NEXT_STEPS))
    sections += comparison_sections(answer)
    if answer.closest:
        sections.append(Section("To make it fit", _advice(answer, is_needed=True), Place.NEXT_STEPS))
        sections.append(Section("The closest config", _entry(answer.closest, answer), Place.TOP))
    else:
        sections += _what_to_change(answer)
    sections.append(wider_space(answer))
    sections.append(Section("Job", [describe_setup(setup)], Place.TERMINAL_ONLY))
    for number, entry in enumerate(answer.shortlist, 1):
        title = f"{number}. Predicted {_speed_and_fit(entry)}{_against_the_first(entry, answer.shortlist[0])}"
        sections.append(Section(title, _entry(entry, answer), Place.TERMINAL_ONLY))
    if answer.baseline:
        sections.append(_baseline(answer.baseline, answer))
    if answer.shortlist:
        effects = describe_effects(answer.effects, answer.shortlist[0].peak_bytes)
        sections.append(Section("Which knob matters in the first config", effects))
    notes = [*_notes(setup), *_on_caveats(answer.shortlist), *_on_cost(answer), *other_notes(answer)]
    sections.append(Section("Notes", [*notes, f"This plan took {counted(answer.dry_runs, 'dry run')}."]))
    return without_empty(sections)


def _speed_and_fit(entry: Prediction) -> str:
    text = ranges.speed(entry)
    if entry.tight:
        text += ", a tight fit"
    return text


def _against_the_first(entry: Prediction, first: Prediction) -> str:
    """Says why a config that is faster does not lead."""
    ratio = entry.predicted_tokens_per_s / first.predicted_tokens_per_s
    is_held_back = entry.tight and not first.tight and ratio > 1
    return f": {ratio:.2f}x the speed of the first, if a trial shows that it fits" if is_held_back else ""


def _baseline(baseline: Prediction, answer: PlanAnswer) -> Section:
    lines = _entry(baseline, answer)
    if baseline.fits is False:
        title = "The baseline does not fit"
        if baseline.tight:
            title += ", though it is close"
        lines.append("; ".join(_made_of(baseline)[:_MAX_PARTS_IN_A_LINE]))
    else:
        title = f"The baseline: predicted {_speed_and_fit(baseline)}"
    return Section(title, lines, Place.TERMINAL_ONLY)


def _what_to_change(answer: PlanAnswer) -> list[Section]:
    first = answer.shortlist[0]
    gain = f", for a predicted {answer.predicted_speed_up:.2f}x the speed" if answer.predicted_speed_up else ""
    sections = []
    if answer.baseline:
        title = f"What changes from {baseline_name(answer.setup, answer.baseline.knobs)}{gain}"
        sections.append(Section(title, describe_changes(first.knobs, answer.baseline.knobs, answer.setup), Place.TOP))
    sections.append(Section("Set outside the config", first.outside_config, Place.TOP))
    sections.append(Section(_advice_title(first), _advice(answer, is_needed=False), Place.TOP))
    return sections


def _made_of(prediction: Prediction) -> list[str]:
    largest_first = sorted(prediction.made_of.items(), key=lambda item: -item[1])
    return [f"{CATEGORY_NAMES[category]}: {format_size(size)}" for category, size in largest_first]


def _warning(answer: HasNotes) -> str:
    return "".join(f"{note.text} " for note in notes_of(answer) if note.kind is NoteKind.OTHER_ALGORITHM)


def _entry(entry: Prediction, answer: PlanAnswer) -> list[str]:
    setup = answer.setup
    memory = f"{_memory(entry, setup)}; host {format_size(entry.host_peak_bytes)} per node"
    if setup.host_memory_bytes:
        memory += f", limit {format_size(setup.host_memory_bytes)}"
    cost = [] if entry.fits is False else ranges.time_and_cost(entry, answer.tokens, answer.price)
    return [memory, describe(entry.knobs), *cost]


def _memory(prediction: Prediction, setup: Setup) -> str:
    text = f"peak {format_size(prediction.peak_bytes)} in {phase_name(prediction.peak_phase)}"
    if prediction.allowance_bytes:
        text += f", plus {format_size(prediction.allowance_bytes)} for the CUDA context, NCCL and fragmentation"
    limit = f", limit {format_size(setup.memory_bytes)}" if setup.memory_bytes else ""
    limit += _excess(prediction.peak_bytes + prediction.allowance_bytes, setup.memory_bytes)
    if prediction.least_memory_bytes and prediction.allowance_bytes:
        return f"needs {format_size(prediction.least_memory_bytes)}{limit} ({text})"
    return text + limit


def _notes(setup: Setup) -> list[str]:
    notes = [NOT_MEASURED]
    if setup.on_cpu:
        notes.append("These figures are for CPU ranks. Give --gpu for a GPU's.")
    return notes


def _on_caveats(entries: list[Prediction]) -> list[str]:
    """Gives each caveat once, and names its configs unless all of them have it."""
    numbers: dict[str, list[str]] = {}
    for number, entry in enumerate(entries, 1):
        if entry.caveat:
            numbers.setdefault(entry.caveat, []).append(str(number))
    notes = []
    for caveat, configs in numbers.items():
        noun = "config" if len(configs) == 1 else "configs"
        whose = "" if len(configs) == len(entries) else f" for {noun} {', '.join(configs)}"
        notes.append(f"Only a trial can tell{whose}: {caveat}.")
    return notes


def _on_cost(answer: EstimateAnswer | PlanAnswer) -> list[str]:
    return [_ONLY_TRAINING_STEPS] if answer.tokens or answer.price else []
