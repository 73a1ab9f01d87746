"""Whether the plan that a folder already holds is a better answer than a new one."""

from autotune.inputs.identity import short_hash
from autotune.inputs.inputs import Inputs
from autotune.spec.prediction import PlanAnswer
from autotune.store.plan_folder import PlanFolder


def hash_of_plan(inputs: Inputs, find: str | None) -> str:
    """Gives what is equal for plans that answer the same question, whatever their trials and their time."""
    gpu = inputs.job.gpu.model_dump(mode="json") if inputs.job.gpu else None
    return short_hash(inputs.identity() | {"gpu": gpu, "find": find})


def earlier_plan(folder: PlanFolder, inputs: Inputs, find: str | None) -> PlanAnswer | None:
    """Gives the folder's plan, if that answers the same question."""
    stored = folder.stored()
    if not stored:
        return None
    if stored.job_hash:
        return stored.answer if stored.job_hash == hash_of_plan(inputs, find) else None
    # Without a hash, only the name of a default folder vouches for the job.
    job = inputs.job
    has_same_gpu = job.gpu and job.gpu.name == stored.setup.hardware.name
    return stored.answer if not job.out and has_same_gpu and stored.find == find else None


def is_poorer(new: PlanAnswer, earlier: PlanAnswer, was_cut_short: bool) -> bool:
    """Tells whether the new plan looked at less than the earlier one, or lacks a part that it has."""
    if not was_cut_short and not _have_the_same_machine(new, earlier):
        return False  # the earlier one is out of date
    if bool(new.shortlist) != bool(earlier.shortlist):
        return not new.shortlist
    if new.dry_runs < earlier.dry_runs:
        return True
    if (earlier.baseline and not new.baseline) or (earlier.timeline and not new.timeline):
        return True
    return was_cut_short and (len(new.effects) < len(earlier.effects) or len(new.advice) < len(earlier.advice))


def _have_the_same_machine(one: PlanAnswer, other: PlanAnswer) -> bool:
    def machine(plan: PlanAnswer) -> object:
        setup = plan.setup
        return setup.hardware.name, setup.hardware.count, setup.memory_bytes, setup.capabilities.versions

    return machine(one) == machine(other)
