"""SIMULATED: today's search and the released one, each in its own code, on GPU-scale jobs and a virtual clock.

No GPU runs. trials/simulated has the jobs and what each step is taken to cost. A run succeeds if its answer is
confirmed at the real accumulation count, and is truly within 3% of the fastest config that fits.
"""

import argparse
import contextlib
import importlib
import tempfile
from types import SimpleNamespace
from unittest import mock

import pandas as pd
import released_code
from virtual import COSTS, Job, Machine, Truth

from autotune.knobs.space import Space
from autotune.search import explorer
from autotune.search.advisor import Advisor
from autotune.search.budget import Budget, Stopped
from autotune.search.confirm import standing_confirmation
from autotune.search.course import Course
from autotune.search.effects import predictable_alternatives
from autotune.search.trials import Trials
from autotune.search.wider import MAX_DRY_RUNS
from autotune.spec import workload
from autotune.spec.estimate import Estimate
from autotune.spec.record import Record

NEAR = 0.97
# What start_up.py measured that a fork saves our own loop and a script at the least: with torch alone imported ahead.
SECONDS_SAVED = (6.0, 4.2)


def with_script(setup, job, workloads):
    """The search asks no more of a script than that there is one, and whether its updates can be shortened."""
    if not job.costs.script_start:
        return setup
    survey = workloads.Survey.model_construct(lengths_vary=False, sets_accumulation=False, rows_per_sample=1)
    return setup.model_copy(update={"script": workloads.Script.model_construct(survey=survey)})


def prepare(machine, job):
    machine.now += job.costs.preparation
    if job.costs.script_start:  # the survey
        machine.now += job.costs.script_start


def run_today(job, truth, seed, seconds):
    """Runs today's search as `run` does. Gives its machine, advisor and records, and why it ended if it did in time."""
    types = SimpleNamespace(Record=Record, Estimate=Estimate, parts=dict)
    machine = Machine(job, truth, seed, types, SECONDS_SAVED, job.costs.cores_beside_a_trial)
    space = Space(job.setup.model_copy(update={"seed": seed}), job.listing, {}, {})
    space.setup = with_script(space.setup, job, workload)
    budget = Budget(None, seconds, lambda: machine.now)
    run = SimpleNamespace(machine=machine, records=[], reason=None, has_advice=False)

    def estimate(setup, knobs):
        budget.check()
        return machine.estimate(setup, knobs)

    def explain():
        if winner := standing_confirmation(space, run.records).winner():
            run.advisor.explorer.look_at(predictable_alternatives(space, winner.found.knobs, run.records).values())
        if not run.has_advice:  # on the space `wide`
            machine.now += MAX_DRY_RUNS * job.costs.dry_run
        run.has_advice = True
        budget.check()

    prepare(machine, job)
    machine.now += job.costs.measuring_rates
    run.advisor = Advisor(space, estimate, lambda: machine.free_cores, clock=lambda: machine.now)
    course = Course(run.advisor, Trials(machine, budget, run.records, lambda record: None), explain)
    with mock.patch.object(explorer, "ThreadPoolExecutor", machine.executor), contextlib.suppress(Stopped):
        run.reason = course.run()
    return run


def today(job, truth, seed, seconds):
    run = run_today(job, truth, seed, seconds)
    confirmation = standing_confirmation(run.advisor.space, run.records)
    winner = confirmation.winner()
    return figures(
        run.machine, truth, run.records, confirmation, bool(winner and winner.is_confirmed), bool(run.reason)
    )


def first_release(job, truth, seed, seconds):
    """Runs the search of release 0.1.0, as its `run` did."""
    names = ["advisor", "budget", "confirm", "effects", "loop", "scout", "trials"]
    old = SimpleNamespace(**{name: importlib.import_module(f"first_release.search.{name}") for name in names})
    spec = {
        name: importlib.import_module(f"first_release.spec.{name}")
        for name in ("record", "estimate", "setup", "space", "workload")
    }
    types = SimpleNamespace(Record=spec["record"].Record, Estimate=spec["estimate"].Estimate, parts=released_parts)
    machine = Machine(job, truth, seed, types)
    card = job.setup.card.model_dump(include={"name", "memory", "tflops", "memory_gb_per_s"})
    fields = job.setup.model_dump() | {"seed": seed, "card": card}
    space = spec["space"].Space(spec["setup"].Setup(**fields), job.listing, {}, {})
    space.setup = with_script(space.setup, job, spec["workload"])
    budget, records, has_ended = old.budget.Budget(None, seconds, lambda: machine.now), [], False

    def estimate(setup, knobs):
        budget.check()
        return machine.estimate(setup, knobs)

    prepare(machine, job)
    advisor = old.advisor.Advisor(space, estimate, lambda: machine.free_cores)
    trials = old.trials.Trials(machine, budget, records, lambda record: None)
    with mock.patch.object(old.scout, "ThreadPoolExecutor", machine.executor), contextlib.suppress(old.budget.Stopped):
        old.loop.Search(advisor, trials).run()
        while trial := old.confirm.Confirmation(space, records).next_trial():
            trials.run(trial)
        if winner := old.confirm.Confirmation(space, records).winner():
            advisor.scout.look_at(old.effects.alternatives(space, winner.found.knobs, records).values())
        has_ended = True
    confirmation = old.confirm.Confirmation(space, records)
    winner = confirmation.winner()
    return figures(machine, truth, records, confirmation, bool(winner and winner.runs), has_ended)


def released_parts(seconds):
    """The release gets today's predictions. It has no parts for attention and for the allocator."""
    parts = dict.fromkeys(importlib.import_module("first_release.dryrun.step_time").PARTS, 0.0)
    for name, value in seconds.items():
        parts[name if name in parts else "matmuls"] += value
    return parts


def figures(machine, truth, records, confirmation, is_confirmed, has_ended):
    winner = confirmation.winner()
    share = truth.share_of_best(winner.found.knobs) if winner else 0
    launches = [record for record in records if record.launched and record.finished]
    searched = [record for record in launches if record.purpose == "search"]
    return {
        "succeeded": is_confirmed and share >= NEAR,
        "confirmed": is_confirmed,
        "checked": bool(winner and confirmation.same_model(winner)),
        "in time": has_ended,
        "of best": share,
        "trials": len(searched),
        "after": sum(record.number > searched[-1].number for record in launches),
        "minutes": machine.now / 60,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(COSTS["jobs"]))
    parser.add_argument("--minutes", type=float, nargs="+", default=[10, 30, 0], help="0 is no budget")
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=1000, help="the search was designed on those below 1000")
    parser.add_argument("--knob-error", type=float, default=0, help="a further error in speed for each knob's value")
    parser.add_argument("--searches", nargs="+", choices=["today", "0.1.0"], default=["today", "0.1.0"])
    arguments = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        released_code.make_importable(folder)
        for job in map(Job, arguments.jobs):
            for seed in range(arguments.first_seed, arguments.first_seed + arguments.seeds):
                truth = Truth(job, seed, arguments.knob_error)
                for minutes in arguments.minutes:
                    for name in arguments.searches:
                        search = today if name == "today" else first_release
                        labels = {"job": job.name, "--time": minutes, "search": name}
                        rows.append(labels | search(job, truth, seed, 60 * minutes or None))
    groups = pd.DataFrame(rows).groupby(["job", "--time", "search"], sort=False)
    extremes = {"worst": groups["of best"].min(), "most after": groups["after"].max()}
    print(f"SIMULATED, means over {arguments.seeds} seeds. `after` counts the launches after the last search trial.")
    print(groups.mean().assign(**extremes).round(3).to_string())


if __name__ == "__main__":
    main()
