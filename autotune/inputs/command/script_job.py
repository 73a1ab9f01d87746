"""Turns what a survey saw of the user's script into the job that is searched."""

import math
from dataclasses import replace
from pathlib import Path

from autotune.inputs.base.base_config import stated, stated_precision
from autotune.inputs.base.normalize import normalized
from autotune.inputs.command.padding_note import padding_notes
from autotune.inputs.command.pins import pinned_for_want_of_code
from autotune.inputs.inputs import Inputs
from autotune.inputs.job import Job
from autotune.knobs.families.optimizer import OPTIMIZER
from autotune.knobs.knob import AUTO, Knob, Listing
from autotune.knobs.registry import KNOBS, is_optional, show_value
from autotune.spec.data import Candidate, Config, Value, get_key
from autotune.spec.deepspeed_keys import BATCH_KEYS, GLOBAL_BATCH_KEY
from autotune.spec.errors import BadInput
from autotune.spec.optimizer_config import TORCH_OPTIMIZERS
from autotune.spec.units import counted
from autotune.spec.workload import Script, Survey

# The Trainer has no argument for DeepSpeed's fused Adam, and changes to its CPU Adam under offload.
_TRAINERS_OPTIMIZERS = (*TORCH_OPTIMIZERS, "adamw_cpu")

Pinned = dict[str, str]  # the knobs that cannot be changed from outside the script, and why


def fallback_config(inputs: Inputs) -> Config:
    """Gives the DeepSpeed config for a Trainer or Accelerate script that has none yet."""
    if inputs.job.base is not None:
        return inputs.base
    stock = {key: value for key, value in inputs.base.items() if key != "optimizer"}
    return stock | dict.fromkeys((*BATCH_KEYS, "gradient_clipping"), "auto")


def surveyed(inputs: Inputs, script: Script, on_cpu: bool) -> Inputs:
    """Gives the inputs with the script's own config and knobs as the baseline, and without the knobs that it pins."""
    job = inputs.job
    survey = script.survey
    base = normalized(survey.ds_config)
    _check_given("global_batch", job.global_batch, base[GLOBAL_BATCH_KEY])
    _check_given("precision", job.precision, stated_precision(base))

    baseline = _baseline(survey)
    overridden, notes = _compare_with_base_file(inputs, base)
    all_pinned = overridden | pinned_for_want_of_code(script) | survey.pinned
    pinned = _of_this_job(all_pinned, asked_for={*inputs.listing, *job.set})
    scripts_values = _values_in_config(base) | survey.knobs
    _check_pins(job, pinned, scripts_values)
    notes += _notes_on_pinned(pinned, scripts_values)

    seq_len, source = _length_to_prove(survey, job.seq_len)
    if inputs.has_trials:
        notes += _notes_on_coverage(survey, job.seq_len, seq_len, source)
    else:
        notes += _notes_on_dry_coverage(survey, seq_len, source)
    notes += padding_notes(survey)
    if script.launch.gpus and job.gpus and script.launch.gpus != job.gpus:
        ranks = "The trials had" if inputs.has_trials else "The dry runs had"
        notes.append(
            f"{ranks} {counted(job.gpus, 'rank')}, as --gpus says, and your command starts {script.launch.gpus}. "
            f"The answer, and its global batch, hold for {job.gpus}."
        )

    changes = {
        "seq_len": seq_len,
        "global_batch": base[GLOBAL_BATCH_KEY],
        "baseline": baseline,
        "base": job.base or base,
    }
    return replace(
        inputs,
        job=job.model_copy(update=changes),
        model=survey.model,
        base=base,
        listing=_listing(inputs.listing, survey, pinned, on_cpu),
        script=script,
        notes=[*inputs.notes, *notes],
    )


def _check_given(key: str, given: object, found: object) -> None:
    if given and given != found:
        raise BadInput(f"{key}: the script trains with {found}, not {given}. Leave it out, or change the script's.")


def _baseline(survey: Survey) -> Candidate:
    """Gives the knobs that the script sets outside its config. One that only a later release knows is passed over."""
    return {name: value for name, value in survey.knobs.items() if name in KNOBS and _is_set(KNOBS[name], value)}


def _is_set(knob: Knob, value: Value) -> bool:
    if not is_optional(knob.name):
        return value is not False
    # In the baseline, an optional knob would join a job that never asked for it.
    unset_value = knob.off_value if knob.default is None else knob.default
    return value != unset_value and not knob.environment(value)  # such a knob reads the script's variables itself


def _of_this_job(pinned: Pinned, asked_for: set[str]) -> Pinned:
    """Leaves out the unknown knobs, and the optional ones that the job does not search or set."""
    return {name: reason for name, reason in pinned.items() if name in asked_for or not is_optional(name)}


def _values_in_config(base: Config) -> Config:
    return {name: get_key(base, knob.key, knob.default) for name, knob in KNOBS.items() if knob.key}


def _compare_with_base_file(inputs: Inputs, base: Config) -> tuple[Pinned, list[str]]:
    """Gives the knobs that the script overrides in a file that it reads, or else a note that it uses another config."""
    differing = []
    for name, knob in KNOBS.items():
        if knob.key and stated(inputs.base, knob.key) not in (None, get_key(base, knob.key)):
            differing.append(name)
    if inputs.job.base is None or not differing:
        return {}, []
    file = Path(str(inputs.job.base)).name
    if any(word.endswith(file) for word in inputs.job.command or []):
        return dict.fromkeys(differing, f"the script overrides the value in {file}"), []
    return {}, [f"The script's own config is the baseline. It differs from --base in {', '.join(differing)}."]


def _check_pins(job: Job, pinned: Pinned, scripts_values: Config) -> None:
    for name, value in job.set.items():
        if name in pinned and value != scripts_values.get(name):
            raise BadInput(f"set: {name}={show_value(value)} cannot take effect: {pinned[name]}. Leave it out.")


def _notes_on_pinned(pinned: Pinned, scripts_values: Config) -> list[str]:
    notes = []
    for name, reason in pinned.items():
        value = scripts_values.get(name)
        if value is None:
            notes.append(f"{name} is pinned: {reason}.")
        else:
            notes.append(f"{name} is pinned at {show_value(value)}: {reason}.")
    return notes


def _listing(listing: Listing, survey: Survey, pinned: Pinned, on_cpu: bool) -> Listing:
    free = {name: values for name, values in listing.items() if name not in pinned}
    own_optimizer = survey.knobs.get(OPTIMIZER.name)
    if own_optimizer:
        possible = TORCH_OPTIMIZERS if on_cpu else _TRAINERS_OPTIMIZERS
        listed = free.get(OPTIMIZER.name, [])
        others = [name for name in possible if name in listed or AUTO in listed]
        free[OPTIMIZER.name] = [own_optimizer, *others]
    return free


def _length_to_prove(survey: Survey, given: int | None) -> tuple[int, str]:
    """Gives the length at which the trials must fit, and the words that say where it comes from."""
    if not survey.has_tokens or not survey.longest:
        return given or 1, ""
    facts = survey.facts
    max_length = facts.max_positions if facts.positions_are_learned and facts.max_positions else math.inf
    # Rows that are cut only as they are batched may be longer than the limit.
    longest_row = min(survey.longest_row or 0, survey.length_limit or math.inf) if survey.lengths_vary else 0
    lengths = [(given or 0, "")]
    if survey.length_limit and not given:
        source = f", the script's {survey.length_limit_name}"
        if 0 < longest_row < survey.length_limit:
            source += f". Its longest row has {longest_row}: to tune for this data alone, give that as --seq-len"
        lengths.append((int(min(survey.length_limit, max_length)), source))
    lengths.append((int(min(longest_row, max_length)), ", the longest row of its data"))
    lengths.append((survey.longest, ", the longest seen. Give --seq-len with your longest"))
    return max(lengths, key=lambda length_and_source: length_and_source[0])


def _notes_on_coverage(survey: Survey, given_seq_len: int | None, seq_len: int, source: str) -> list[str]:
    """Says how much of the script's work the trials prove to fit."""
    notes = []
    if survey.lengths_vary:
        notes.append(
            f"Batches vary in length (from {survey.shortest} to {survey.longest} were seen), so every trial times the "
            "same updates, and padding is not counted. compile may compile again for lengths that no trial met."
        )
    if survey.has_input_ids and (survey.lengths_vary or seq_len != survey.longest):
        notes.append(f"The fit is proved on a batch stretched to {seq_len} tokens{source}.")
    elif survey.lengths_vary or (given_seq_len and given_seq_len != survey.longest):
        notes.append(f"The batch has no input_ids to stretch, so the fit holds for the longest seen: {survey.longest}.")
    if not survey.has_tokens and not given_seq_len:
        notes.append("The batches hold no tokens, so a sample counts as one.")
    if survey.has_evaluation:
        notes.append("Every trial ran one evaluation batch.")
    else:
        notes.append("Evaluation was not covered.")
    return notes


def _notes_on_dry_coverage(survey: Survey, seq_len: int, source: str) -> list[str]:
    """Says how much of the script's work a plan or an estimate counts."""
    notes = []
    if survey.has_input_ids and (survey.lengths_vary or seq_len != survey.longest):
        notes.append(f"Dry runs stretch its batches. Its own length is taken to be {seq_len} tokens{source}.")
    elif not survey.has_input_ids:
        notes.append("The batch has no input_ids to stretch, so the figures hold for the script's first batches.")
    if not survey.has_tokens and seq_len == 1:
        notes.append("The batches hold no tokens, so a sample counts as one.")
    notes.append("One evaluation batch is counted." if survey.has_evaluation else "Evaluation is not counted.")
    return notes
