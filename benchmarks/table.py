"""A recorded table in place of real trials and dry runs, with its measured noise and a clock of its own."""

import json
import math
import random
import statistics
from pathlib import Path

import yaml

from autotune.inputs.space_file import read_space
from autotune.knobs.space import Space
from autotune.search.advisor import Advisor
from autotune.search.budget import Budget
from autotune.search.course import Course
from autotune.search.loop import Search
from autotune.search.trials import Trials
from autotune.spec.estimate import Estimate
from autotune.spec.record import Record
from autotune.spec.setup import Setup
from autotune.spec.trial import TrialLength

FOLDER = Path(__file__).parents[1] / "trials/tables"
RECORDED_ACCUMULATION = 4  # the most micro steps in an update of a table's trials


class Table:
    def __init__(self, name):
        content = json.loads((FOLDER / f"{name}.json").read_text())
        listing = read_space(yaml.safe_load((FOLDER / f"{name}.yaml").read_text())["space"])
        self.setup = Setup(**content["setup"])
        self.space = Space(self.setup, listing, {}, {})
        self.rows = {self.space.identity(row["knobs"]): row for row in content["rows"]}
        fitting = [row for row in self.rows.values() if row["status"] == "ok"]
        logs = [[[math.log(seconds) for seconds in run["update_seconds"]] for run in row["runs"]] for row in fitting]
        for row, runs in zip(fitting, logs, strict=True):
            row["seconds"] = math.exp(statistics.median(map(statistics.median, runs)))
        self.best_seconds = min(row["seconds"] for row in fitting)
        self.within_runs = statistics.median(statistics.stdev(run) for runs in logs for run in runs)
        self.between_runs = math.sqrt(
            statistics.fmean(statistics.variance(map(statistics.median, runs)) for runs in logs)
        )

    def row(self, knobs):
        return self.rows[self.space.identity(knobs)]

    def share_of_best(self, knobs):
        return self.best_seconds / self.row(knobs).get("seconds", math.inf)


def timed_fields(trial, timed):
    """Gives the fields of a record that follow from its timed updates."""
    speeds = [trial.tokens_per_update / seconds for seconds in timed]
    return {
        "status": "slow" if trial.length.is_too_slow(timed) else "ok",
        "tokens_per_s": statistics.median(speeds),
        "tokens_per_s_spread": statistics.stdev(speeds) if len(speeds) > 1 else None,
        "update_seconds": timed,
        "extrapolated": trial.accumulation_run < trial.accumulation,
    }


class Replay:
    """A `Runner`, and the dry runs beside it."""

    slots = 1

    def __init__(self, table, seed):
        self.table, self._generator = table, random.Random(seed)
        self.trial_seconds = self.dry_seconds = 0.0
        self.history = []  # after each launched trial: its knobs, and both clocks
        self._record = None

    @property
    def free_cores(self):
        return 0 if self._record else 1

    def estimate(self, setup, knobs):
        row = self.table.row(knobs)
        self.dry_seconds += row["dry_seconds"]
        return Estimate(knobs=knobs, **row["estimate"])

    def start(self, number, trial):
        row = self.table.row(trial.knobs)
        fields = {"number": number, "peak_bytes": row["peak_bytes"], "cap_bytes": trial.memory_bytes}
        if row["status"] == "ok":
            fields |= self._train(row, trial)
        else:
            fields |= {"status": row["status"], "seconds": row["runs"][0]["seconds"]}
        self._record = Record(**fields, **trial.record_fields())
        self.trial_seconds += self._record.seconds
        self.history.append((trial.knobs, self.trial_seconds, self.dry_seconds))

    def wait(self, seconds):
        record, self._record = self._record, None
        return record

    def cancel(self):
        return []

    def skip(self, trial, record):
        pass

    @property
    def seconds(self):
        """All the time so far. On CPU ranks dry runs and trials take turns, and dry runs are counted on one core."""
        return self.trial_seconds + self.dry_seconds

    def search(self, trials=None, seconds=None, seed=0, earlier=None, confirm=True, sampler="informed"):
        """The product's own search and confirmation. Gives the advisor, the records, and why the search ended."""
        space = Space(self.table.setup.model_copy(update={"seed": seed}), {}, {}, {})
        space.values, space.pins = self.table.space.values, self.table.space.pins
        advisor = Advisor(
            space, self.estimate, lambda: self.free_cores, earlier, sampler=sampler, clock=lambda: self.seconds
        )
        records = []
        ledger = Trials(self, Budget(trials, seconds, lambda: self.seconds), records, lambda record: None)
        reason = (Course if confirm else Search)(advisor, ledger).run()
        return advisor, records, reason

    def _train(self, row, trial):
        table, length, timed = self.table, trial.length, []
        recorded_share = min(1, RECORDED_ACCUMULATION / trial.accumulation)
        share = trial.accumulation_run / trial.accumulation
        runs = row["runs"]
        start_up = statistics.median(run["seconds"] - run["training_seconds"] for run in runs)
        warm_up = statistics.median(
            run["training_seconds"] - sum(run["update_seconds"]) * recorded_share for run in runs
        )
        level = row["seconds"] * self._generator.lognormvariate(0, table.between_runs)
        while not (length.is_enough(timed, sum(timed) * share) or length.is_too_slow(timed)):
            timed.append(level * self._generator.lognormvariate(0, table.within_runs))
        checked = length.checked_updates * trial.check_accumulation / trial.accumulation
        whole_warm_up_updates = checked + (length.warm_up - length.checked_updates) * share
        training = max(0, warm_up) * whole_warm_up_updates / (TrialLength().warm_up * recorded_share)
        training += sum(timed) * share
        return timed_fields(trial, timed) | {
            "training_seconds": training,
            "seconds": start_up + training,
            "losses": [6.0, 5.0],  # a table holds no losses, so all its configs agree
        }
