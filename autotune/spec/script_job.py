"""Turns what a survey saw of the user's script into the job that is searched."""

from dataclasses import replace
from pathlib import Path

from autotune.spec import base_config
from autotune.spec.data import Config, get_key
from autotune.spec.errors import BadInput
from autotune.spec.inputs import Inputs
from autotune.spec.knobs import KNOBS, show_value
from autotune.spec.space_file import AUTO, Listing
from autotune.spec.workload import Script, Survey

# The Trainer has no argument for DeepSpeed's fused Adam, and changes to its CPU Adam under offload.
_TRAINERS_OPTIMIZERS = ["adamw_torch", "adamw_torch_fused", "adamw_cpu"]


def fallback_config(inputs: Inputs) -> Config:
    """For a Trainer or Accelerate script that has no DeepSpeed config yet."""
    if inputs.job.base is not None:
        return inputs.base
    stock = {key: value for key, value in inputs.base.items() if key != "optimizer"}
    return stock | dict.fromkeys((*base_config.BATCH_KEYS, "gradient_clipping"), "auto")


def surveyed(inputs: Inputs, script: Script, on_cpu: bool) -> Inputs:
    survey, job = script.survey, inputs.job
    assert survey is not None
    base = base_config.normalized(survey.ds_config)
    _check_given(job.global_batch, base["train_batch_size"], "global_batch")
    _check_given(job.precision, base_config.stated_precision(base), "precision")
    overridden, notes = _against_base_file(inputs, base)
    pinned = overridden | survey.pinned
    today = survey.knobs | {name: get_key(base, knob.key, knob.default) for name, knob in KNOBS.items() if knob.key}
    for name, value in job.set.items():
        if name in pinned and value != today.get(name):
            raise BadInput(f"set: {name}={show_value(value)} cannot take effect: {pinned[name]}. Leave it out.")
    for name, reason in pinned.items():
        value = f" at {show_value(today[name])}" if today.get(name) is not None else ""
        notes.append(f"{name} is pinned{value}: {reason}.")
    seq_len = max(job.seq_len or 1, (survey.longest or 1) if survey.has_tokens else 1)
    baseline = {name: value for name, value in survey.knobs.items() if value is not False}
    changes = {"seq_len": seq_len, "global_batch": base["train_batch_size"], "baseline": baseline}
    return replace(
        inputs,
        job=job.model_copy(update=changes | {"base": job.base or base}),
        model=survey.model,
        base=base,
        listing=_listing(inputs.listing, survey, pinned, on_cpu),
        script=script,
        notes=notes + _coverage(survey, job.seq_len, seq_len),
    )


def _check_given(given: object, found: object, key: str) -> None:
    if given and given != found:
        raise BadInput(f"{key}: the script trains with {found}, not {given}. Leave it out, or change the script's.")


def _against_base_file(inputs: Inputs, base: Config) -> tuple[dict[str, str], list[str]]:
    """The knobs that the script overrides in a file that it reads, or else a note that it uses another config."""
    given = {name: base_config.stated(inputs.base, knob.key) for name, knob in KNOBS.items() if knob.key}
    differing = [name for name, value in given.items() if value not in (None, get_key(base, KNOBS[name].key or ""))]
    if inputs.job.base is None or not differing:
        return {}, []
    file = Path(str(inputs.job.base)).name
    if any(word.endswith(file) for word in inputs.job.command or []):
        return dict.fromkeys(differing, f"the script overrides the value in {file}"), []
    return {}, [f"The script's own config is the baseline. It differs from --base in {', '.join(differing)}."]


def _listing(listing: Listing, survey: Survey, pinned: dict[str, str], on_cpu: bool) -> Listing:
    free = {name: values for name, values in listing.items() if name not in pinned}
    if own := survey.knobs.get("optimizer"):
        possible = _TRAINERS_OPTIMIZERS[: 2 if on_cpu else 3]
        listed = free.get("optimizer", [])
        free["optimizer"] = [own, *(name for name in possible if name in listed or AUTO in listed)]
    return free


def _coverage(survey: Survey, given: int | None, seq_len: int) -> list[str]:
    notes = []
    if survey.lengths_vary:
        notes.append(
            f"Batches vary in length (from {survey.shortest} to {survey.longest} were seen), so every trial times the "
            "same updates, and padding is not counted. compile may compile again for lengths that no trial met."
        )
    if survey.has_input_ids and (survey.lengths_vary or seq_len != survey.longest):
        more = "" if given == seq_len else ", the longest seen. Give --seq-len with your longest"
        notes.append(f"The fit is proved on a batch stretched to {seq_len} tokens{more}.")
    elif survey.lengths_vary or (given and given != survey.longest):
        notes.append(f"The batch has no input_ids to stretch, so the fit holds for the longest seen: {survey.longest}.")
    if not survey.has_tokens and not given:
        notes.append("The batches hold no tokens, so a sample counts as one.")
    covered = "Every trial ran one evaluation batch." if survey.has_evaluation else "Evaluation was not covered."
    return [*notes, covered]
