"""Where nothing fits: the memory limit, and how far the closest config was from it."""

from autotune.spec.outcome import Closest, Outcome
from autotune.spec.prediction import PlanAnswer
from autotune.spec.setup import Setup
from autotune.spec.units import format_size


def shortfall_of_run(outcome: Outcome) -> str | None:
    """Says by how much a run's closest trial missed which limit. It is None where the run has no such trial."""
    closest, setup = outcome.closest, outcome.setup
    if not closest or not setup:
        return None
    limit = _limit_of(closest, setup)
    if not closest.missed_by_bytes:
        return f"the closest config ran out of memory under {limit}"
    return f"the closest config is {format_size(closest.missed_by_bytes)} over {limit}"


def describe_closest(closest: Closest, setup: Setup | None) -> str:
    """Says what the closest trial needs, and how much of the limit it could have."""
    needed = format_size(closest.needed_bytes)
    if closest.where == "host":
        needs = f"trial {closest.number} needs about {needed} of host memory"
    else:
        needs = f"trial {closest.number} needs about {needed} for its tensors"
    limit = _limit_of(closest, setup) if setup else "the limit"
    if closest.missed_by_bytes:
        room = closest.needed_bytes - closest.missed_by_bytes
        if closest.where == "device" and setup and room != setup.memory_bytes:
            limit = f"the {format_size(room)} that {limit} leaves for them"
        return f"{needs}, which is {format_size(closest.missed_by_bytes)} over {limit}"
    cause = "other memory on the host" if closest.where == "host" else "fragmentation"
    return f"{needs}, which is within {limit}: {cause} took the rest"


def _limit_of(closest: Closest, setup: Setup) -> str:
    return _host_limit(setup) if closest.where == "host" else _device_limit(setup)


def shortfall_of_plan(plan: PlanAnswer) -> str | None:
    """Says by how much a plan's closest config is over each limit. It is None where something should fit."""
    closest, setup = plan.closest, plan.setup
    if not closest:
        return None
    excesses = []
    on_the_device = closest.peak_bytes + closest.allowance_bytes
    if setup.memory_bytes and on_the_device > setup.memory_bytes:
        excesses.append(f"{format_size(on_the_device - setup.memory_bytes)} over {_device_limit(setup)}")
    if setup.host_memory_bytes and closest.host_peak_bytes > setup.host_memory_bytes:
        excess = f"{format_size(closest.host_peak_bytes - setup.host_memory_bytes)} over {_host_limit(setup)}"
        if closest.host_peak_phase == "save":
            excess += " when it saves a checkpoint"
        excesses.append(excess)
    return f"the closest config is {', and '.join(excesses)}" if excesses else None


def _device_limit(setup: Setup) -> str:
    if not setup.memory_bytes:
        return f"the {setup.device_word}'s own limit"
    return f"the limit of {format_size(setup.memory_bytes)} per {setup.device_word}"


def _host_limit(setup: Setup) -> str:
    if not setup.host_memory_bytes:
        return "the host's own limit"
    return f"the limit of {format_size(setup.host_memory_bytes)} of host memory per node"
