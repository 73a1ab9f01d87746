"""One config's dry run, from a job to the answer of `estimate`."""

import dataclasses
import math
import time
from collections.abc import Callable

from autotune.inputs.base.base_config import stated
from autotune.inputs.batch_sizes import base_micro_batch
from autotune.inputs.inputs import Inputs
from autotune.inputs.job import Job, notes_on_unused_keys
from autotune.inputs.layout import baseline_layout
from autotune.knobs.families.batch import MICRO_BATCH
from autotune.knobs.families.optimizer import FUSED_TORCH_ADAM, OPTIMIZER
from autotune.knobs.space import Space
from autotune.predict import fit
from autotune.predict.cost import priced
from autotune.search.advice import Advice, needs_room
from autotune.search.budget import Budget, Stopped
from autotune.search.changes import only_the_host_lacks_room
from autotune.search.screening import Screening
from autotune.search.verdict import notes_on_retries, prediction_of
from autotune.search.wider import advice_on_wide
from autotune.spec.deepspeed_keys import ACCUMULATION_KEY, MICRO_BATCH_KEY
from autotune.spec.errors import BadInput, RunFailed
from autotune.spec.estimate import Estimate, NoEstimate
from autotune.spec.notes import Note, NoteKind, note_fields
from autotune.spec.optimizer_config import optimizer_of
from autotune.spec.optimizers import ADAMW, change_of_algorithm, optimizer_in
from autotune.spec.parallel import ParallelDims
from autotune.spec.prediction import EstimateAnswer
from autotune.spec.setup import Setup
from autotune.spec.units import format_size
from autotune.tuning.planner import Planner, open_planner
from autotune.tuning.reading import read_in_time


def estimate_job(job: Job, say: Callable[[str], None] = lambda _: None) -> EstimateAnswer:
    """Dry-runs the one config that the job describes. `say` is told where advice will keep the user waiting."""
    started = time.monotonic()
    budget = Budget(None, job.time, started=started)

    has_answer = False

    def check_time() -> None:
        if has_answer:
            budget.check()
        elif budget.stop_reason:
            raise RunFailed("The time was up before the dry run had an answer. Give more --time.")

    with open_planner(read_in_time(job, started, one_config), check_time) as planner:
        if job.command:
            planner = planner.with_pins_as_baseline()
        space = planner.space()
        found = _dry_run(planner, space)
        has_answer = True
        if needs_room(found, space.setup):
            say(f"{_what_is_needed(found, space.setup)}. Trying remedies, which may take minutes without --time.")
        advice, later_notes = _advice_and_notes(job, planner, space, found)

    setup = space.setup
    return EstimateAnswer(
        **dict(priced(prediction_of(found, setup), setup.dims.ranks, job.tokens, job.one_price)),
        setup=setup,
        tokens=job.tokens,
        price=job.one_price,
        advice=advice.lines(),
        remedies=advice.remedies(),
        **note_fields(_notes(job, space) + notes_on_retries(found, "This config") + later_notes),
    )


def _what_is_needed(found: Estimate, setup: Setup) -> str:
    if only_the_host_lacks_room(found, setup):
        return f"The host needs {format_size(found.host_peak_bytes)} per node"
    return f"Each {setup.device_word} needs {format_size(fit.least_memory(found, setup))}"


def _dry_run(planner: Planner, space: Space) -> Estimate:
    reason = space.why_not(space.baseline)
    if reason:
        raise BadInput(f"This config is invalid: {reason}.")
    found = planner.estimator(space.setup, space.baseline)
    if isinstance(found, NoEstimate):
        raise RunFailed(f"This config cannot be dry-run, so only a trial can tell whether it fits: {found.reason}")
    return found


def _advice_and_notes(job: Job, planner: Planner, space: Space, found: Estimate) -> tuple[Advice, list[Note]]:
    """Makes the dry runs that follow the config's own, for as long as there is time."""
    advice = Advice(space, planner.space, Screening(planner.estimator, planner.estimator.screen), found)
    notes = []
    try:
        for algorithm in job.optimizers:
            notes.append(_note_on_optimizer(planner, algorithm))
        notes += advice_on_wide(space, [found], advice.shared_run, may_change_others=False)
        advice.for_one_config()
    except Stopped:
        notes.append(Note(NoteKind.NO_EVIDENCE, "The time was up before all advice was dry-run. Give more --time."))
    return advice, notes


def one_config(job: Job) -> Inputs:
    """Gives the job whose baseline is the config to estimate."""
    if job.command:  # its baseline comes from the script's survey, and only then can `set` go into it
        return Inputs.read(job.model_copy(update={"space": {"knobs": {}}}))
    knobs = job.baseline | job.set
    changes = {"baseline": knobs, "set": {}, "space": {"knobs": {}}, "optimizers": []}
    inputs = Inputs.read(job.model_copy(update=changes), check_batch=False)
    base = dict(inputs.base)
    # A layout that is only tried out keeps the global batch and the micro batch, as it does in a search.
    ranks = job.gpus or 1
    own = ParallelDims.of(ranks, baseline_layout(base, job.baseline))
    replica = ParallelDims.of(ranks, inputs.layout).replica
    if not inputs.fixed_global_batch:
        # With no global batch to keep, DeepSpeed's default holds: the micro batch, with no accumulation.
        base[MICRO_BATCH_KEY] = knobs.get(MICRO_BATCH.name) or stated(base, MICRO_BATCH_KEY) or 1
        base[ACCUMULATION_KEY] = math.ceil((stated(base, ACCUMULATION_KEY) or 1) * replica / own.replica)
    elif replica != own.replica and (micro_batch := base_micro_batch(base, inputs.fixed_global_batch, own)):
        base[MICRO_BATCH_KEY] = micro_batch
    inputs = dataclasses.replace(inputs, base=base)
    if job.gpus or not inputs.layout:  # or else it is the machine that tells whether there are ranks enough
        inputs.check_batch(job.gpus or 1)
    return inputs


def _note_on_optimizer(planner: Planner, algorithm: str) -> Note:
    """Dry-runs the same config with an algorithm that `--optimizers` names, and says what it needs."""
    optimizer = FUSED_TORCH_ADAM if algorithm == ADAMW else algorithm
    setting = f"{OPTIMIZER.name}={optimizer}"
    try:
        space = planner.space(baseline=planner.inputs.job.baseline | {OPTIMIZER.name: optimizer})
    except BadInput as error:
        return Note(NoteKind.NOT_SEARCHED, str(error).removeprefix("baseline: "))
    reason = space.why_not(space.baseline)
    found = NoEstimate(reason) if reason else planner.estimator(space.setup, space.baseline)
    if isinstance(found, NoEstimate):
        return Note(NoteKind.NOT_SEARCHED, f"{setting} has no estimate: {found.reason}.")
    verdict = {True: ", and should fit", False: ", and does not fit", None: ""}[prediction_of(found, space.setup).fits]
    text = f"With {setting}, the peak is {format_size(found.peak_bytes)}{verdict}. --set {setting} shows it in full."
    return Note(NoteKind.NOT_SEARCHED, text)


def _notes(job: Job, space: Space) -> list[Note]:
    notes = space.setup.assumptions + space.notes + space.missing_package_notes()
    own_optimizer = optimizer_in(job.baseline) or optimizer_of(space.setup.base)
    change = change_of_algorithm(optimizer_in(space.baseline) or own_optimizer, own_optimizer)
    if change:
        notes.insert(0, change)
    for name in job.baseline | job.set:
        if name not in space.baseline:
            notes.append(Note(NoteKind.NO_EFFECT, f"{name} has no effect on this config."))
    notes += [Note(NoteKind.NO_EFFECT, text) for text in notes_on_unused_keys(job, "estimate")]
    return notes
