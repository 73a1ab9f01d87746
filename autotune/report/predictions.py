"""`estimate`'s and `plan`'s answers in words."""

from autotune.report.summary import Section, describe_changes, describe_effect, describe_setup, other_notes, phase_name
from autotune.spec.estimate import HOLDER_NAMES
from autotune.spec.knobs import describe
from autotune.spec.optimizers import OTHER_ALGORITHM
from autotune.spec.prediction import EstimateAnswer, PlanAnswer, Prediction
from autotune.spec.setup import Setup
from autotune.spec.units import format_size

NOT_MEASURED = "Nothing was measured: memory is from a dry run, and speed is a prediction. `autotune run` measures."
_MAIN_HOLDERS = 4


def estimate_headline(answer: EstimateAnswer) -> str:
    verdict = {True: "Should fit", False: "Does not fit", None: "Estimate"}[answer.fits]
    tight = ", but it is tight" if answer.fits else ", though it is close"
    return f"{_warning(answer.notes)}{verdict}{tight * answer.tight}: {_memory(answer, answer.setup)}"


def estimate_sections(answer: EstimateAnswer) -> list[Section]:
    setup, work = answer.setup, answer.work
    host = f"host: {format_size(answer.host_peak_bytes)} of tensors per node"
    memory = [f"{phase_name(phase)}: {format_size(peak)}" for phase, peak in answer.phase_peak_bytes.items()]
    memory.append(host + (f", limit {format_size(setup.host_memory_bytes)}" if setup.host_memory_bytes else ""))
    parts = sorted(answer.predicted_seconds.items(), key=lambda item: -item[1])
    speed = [
        f"{answer.predicted_step_seconds:.3g} s per optimizer step, {answer.predicted_tokens_per_s:,.0f} tokens/s",
        ", ".join(f"{part.replace('_', ' ')} {seconds / answer.step_seconds:.0%}" for part, seconds in parts[:4]),
        f"per rank and step: {work.flops / 1e12:.3g} TFLOP, {format_size(work.bytes_moved + work.matmul_bytes)} moved, "
        f"{work.collectives:,} collectives of {format_size(work.collective_bytes)}, "
        f"{format_size(work.host_transfer_bytes)} to and from the host",
    ]
    base = "from the stock ZeRO-3 config" if setup.base_is_stock else "your config"
    job = [describe_setup(setup), f"{answer.trainable_parameters:,} trainable", f"{base}: {describe(answer.knobs)}"]
    sections = [
        Section("Job", job),
        Section("The peak is made of", _made_of(answer)),
        Section("Peaks", memory),
        Section(f"Predicted speed on {setup.card.name}", speed),
        Section("To make it fit", answer.advice),
        Section("Notes", _notes(answer.caveat, setup) + other_notes(answer.notes)),
    ]
    return [section for section in sections if section.lines]


def plan_headline(answer: PlanAnswer) -> str:
    if not answer.shortlist:
        return "Nothing in this space should fit (predicted, not measured)"
    found = {
        "gpus": f"The fewest devices that should fit: {answer.gpus}",
        "seq_len": f"The longest sequence that should fit: {answer.seq_len}",
        None: "Configs that should fit",
    }
    return f"{_warning(answer.notes)}{found[answer.find]} (predicted, not measured)"


def plan_sections(answer: PlanAnswer) -> list[Section]:
    setup = answer.setup
    sections = [Section("Job", [describe_setup(setup)])]
    for place, entry in enumerate(answer.shortlist, 1):
        title = f"{place}. Predicted {entry.predicted_tokens_per_s:,.0f} tokens/s" + ", a tight fit" * entry.tight
        sections.append(Section(title, _entry(entry, setup)))
    if answer.baseline:
        sections.append(_baseline(answer.baseline, setup))
    if answer.closest:
        sections += [Section("The closest", _entry(answer.closest, setup)), Section("To make it fit", answer.advice)]
    else:
        sections += _about_the_first(answer)
    caveat = next((entry.caveat for entry in answer.shortlist if entry.caveat), None)
    notes = [*_notes(caveat, setup), *other_notes(answer.notes), f"{answer.dry_runs} dry runs."]
    return [section for section in (*sections, Section("Notes", notes)) if section.lines]


def _baseline(baseline: Prediction, setup: Setup) -> Section:
    if baseline.fits is False:
        title = "The baseline does not fit" + ", though it is close" * baseline.tight
        return Section(title, [*_entry(baseline, setup), "; ".join(_made_of(baseline)[:_MAIN_HOLDERS])])
    title = f"The baseline: predicted {baseline.predicted_tokens_per_s:,.0f} tokens/s"
    return Section(title + ", a tight fit" * baseline.tight, _entry(baseline, setup))


def _about_the_first(answer: PlanAnswer) -> list[Section]:
    first = answer.shortlist[0]
    gain = f", for a predicted {answer.predicted_speed_up:.2f}x the speed" if answer.predicted_speed_up else ""
    changes = describe_changes(first.knobs, answer.baseline.knobs) if answer.baseline else []
    effects = [describe_effect(effect, first.peak_bytes) for effect in answer.effects]
    return [
        Section(f"Changed in the first config{gain}", changes),
        Section("Which knob matters in the first config", effects),
        Section("Set outside the first config", first.outside_config),
    ]


def _made_of(prediction: Prediction) -> list[str]:
    largest_first = sorted(prediction.made_of.items(), key=lambda item: -item[1])
    return [f"{HOLDER_NAMES[holder]}: {format_size(size)}" for holder, size in largest_first]


def _warning(notes: list[str]) -> str:
    return "".join(f"{note} " for note in notes if note.startswith(OTHER_ALGORITHM))


def _entry(entry: Prediction, setup: Setup) -> list[str]:
    return [f"{_memory(entry, setup)}; host {format_size(entry.host_peak_bytes)} per node", describe(entry.knobs)]


def _memory(prediction: Prediction, setup: Setup) -> str:
    text = f"peak {format_size(prediction.peak_bytes)} in {phase_name(prediction.peak_phase)}"
    if prediction.allowance_bytes:
        text += f", plus {format_size(prediction.allowance_bytes)} for context, NCCL and fragmentation"
    return text + (f", limit {format_size(setup.memory_bytes)}" if setup.memory_bytes else "")


def _notes(caveat: str | None, setup: Setup) -> list[str]:
    profile = ["These figures are for CPU ranks. Give --gpu for a GPU's."] * setup.on_cpu
    return [NOT_MEASURED, *profile, *([f"Only a trial can tell: {caveat}."] if caveat else [])]
