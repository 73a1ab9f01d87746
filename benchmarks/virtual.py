"""Simulated GPUs on a virtual clock, which stand in for the trials and the dry runs of a search.

The predictions are the product's own, from recorded dry runs. The truth differs from them by seeded errors.
"""

import functools
import heapq
import json
import math
import random
import statistics
from pathlib import Path
from types import SimpleNamespace

import yaml
from table import timed_fields

from autotune.inputs.space_file import read_space
from autotune.knobs.space import Space
from autotune.predict import fit
from autotune.spec.setup import Setup

FOLDER = Path(__file__).parents[1] / "trials/simulated"
COSTS = yaml.safe_load((FOLDER / "costs.yaml").read_text())
_MEDIAN_IN_DEVIATIONS = statistics.NormalDist().inv_cdf(0.75)  # of the size of a normal error
_SAME_TENSORS = ("zero_stage", "micro_batch", "checkpointing", "offload_optimizer")
_POLL_SECONDS = 1.0
_LOSSES = (10.0, 9.5, 9.0, 8.5, 8.0, 7.5)  # all configs learn alike


class Job:
    """A job's space, its recorded dry runs and its costs."""

    def __init__(self, name):
        self.name = name
        self.costs = SimpleNamespace(**{"script_start": None} | COSTS["all"] | COSTS["jobs"][name])
        path = FOLDER / self.costs.dry_runs
        content = json.loads(path.with_suffix(".json").read_text())
        self.setup = Setup(**content["setup"])
        self.listing = read_space(yaml.safe_load(path.with_suffix(".yaml").read_text())["space"])
        self.space = Space(self.setup, self.listing, {}, {})
        self.rows = {self._identity(row["knobs"]): row for row in content["rows"]}
        self._row = functools.cache(lambda items: self.rows[self._identity(dict(items))])

    def row(self, knobs):
        """Gives the recorded dry run. That of a compiled config is its eager twin's."""
        return self._row(tuple(knobs.items()))

    def _identity(self, knobs):
        return self.space.identity(self.space.nearest(knobs | {"compile": False}))


class Truth:
    """How fast and how large each of a job's configs really is, for one seed."""

    def __init__(self, job, seed, knob_error=0.0):
        """`knob_error` is the deviation of a further error in speed, for each value of each knob."""
        self._job, self._seed, self._knob_error = job, seed, knob_error
        self.cap = fit.room_for_tensors(job.setup)
        self.best_seconds = min(self.seconds(row) for row in job.rows.values() if self.fits(row))

    def seconds(self, row):
        deviation = math.log1p(self._job.costs.median_speed_error) / _MEDIAN_IN_DEVIATIONS
        error = deviation * self._normal("speed", row["knobs"]["zero_stage"])
        error += self._knob_error * sum(self._normal(*setting) for setting in row["knobs"].items())
        return sum(row["estimate"]["predicted_seconds"].values()) * math.exp(error)

    def peak(self, row):
        error = self._job.costs.peak_error * self._normal("peak", *map(row["knobs"].get, _SAME_TENSORS))
        return int(row["estimate"]["peak_bytes"] * (1 + error))

    def fits(self, row):
        return self.peak(row) * (1 + self._job.costs.lost_to_the_allocator) <= self.cap

    def share_of_best(self, knobs):
        row = self._job.row(knobs)
        return self.best_seconds / self.seconds(row) if self.fits(row) else 0

    def _normal(self, *key):
        return _normal(self._seed, *key)


@functools.lru_cache(maxsize=1000, typed=True)
def _normal(*key):
    return random.Random(str(key)).gauss(0, 1)


class Machine:
    """A `Runner` with one slot, the dry runs beside it, and the clock that they both advance."""

    slots = 1

    def __init__(self, job, truth, seed, types, seconds_saved=(0, 0), cores_beside_a_trial=0):
        """`types` has the release's `Record` and `Estimate`. `seconds_saved` are of our loop's start and a script's."""
        self.now = 0.0
        self._job, self._costs, self._truth, self._types = job, job.costs, truth, types
        self._generator = random.Random(seed)
        self._seconds_saved, self._cores_beside_a_trial = seconds_saved, cores_beside_a_trial
        self._dry_run, self._compiled = set(), set()
        self._record, self._ends_at = None, 0.0

    # Dry runs

    @property
    def free_cores(self):
        return self._cores_beside_a_trial if self._record else self._costs.cores

    def estimate(self, setup, knobs):
        row = self._job.row(knobs)
        if id(row) not in self._dry_run:
            self._dry_run.add(id(row))
            self.now += self._costs.dry_run
        fields = row["estimate"]
        reserved = int(fields["peak_bytes"] * (1 + self._costs.lost_to_the_allocator))
        return self._types.Estimate(
            **fields | {"predicted_seconds": self._types.parts(fields["predicted_seconds"])},
            knobs=knobs,
            phase_peak_bytes={fields["peak_phase"]: fields["peak_bytes"]},
            reserved_bytes=reserved,
            least_memory_bytes=reserved + fit.outside_allocator(self._job.setup),
            caveat="compiled code cannot be dry-run" if knobs["compile"] else None,
        )

    def executor(self, workers):
        """Stands in for a thread pool: each item starts when a worker is free, and all end together."""
        return _Executor(self, workers)

    # Trials

    def start(self, number, trial):
        row, start_up = self._job.row(trial.knobs), self.seconds_to_start(trial.script)
        fields = {"number": number, "cap_bytes": self._truth.cap, "peak_bytes": self._truth.peak(row)}
        if self._truth.fits(row):
            fields |= self._train(trial, row)
        else:
            first_step = self._truth.seconds(row) / trial.accumulation
            fields |= {"status": "oom", "peak_bytes": self._truth.cap, "training_seconds": first_step}
        saving = self._costs.saving if trial.length.gathers_weights and trial.knobs["zero_stage"] == 3 else 0
        seconds = start_up + fields["training_seconds"] + saving
        self._record = self._types.Record(**fields, **trial.record_fields(), seconds=seconds)
        self._ends_at = self.now + seconds

    def wait(self, seconds):
        self.now = max(self.now, min(self.now + _POLL_SECONDS, self._ends_at))
        if self.now < self._ends_at:
            return None
        record, self._record = self._record, None
        return record

    def cancel(self):
        record, self._record = self._record, None
        return [
            self._types.Record(number=record.number, knobs=record.knobs, purpose=record.purpose, status="interrupted")
        ]

    def skip(self, trial, record):
        pass

    def seconds_to_start(self, is_script):
        if is_script:
            return self._costs.script_start - self._seconds_saved[1]
        return self._costs.own_loop_start - self._seconds_saved[0]

    def _train(self, trial, row):
        costs, length, timed = self._costs, trial.length, []
        share = trial.accumulation_run / trial.accumulation
        level = self._truth.seconds(row) * self._generator.lognormvariate(0, costs.noise_between_launches)
        while not (length.is_enough(timed, sum(timed) * share) or length.is_too_slow(timed)):
            timed.append(level * self._generator.lognormvariate(0, costs.noise_within_a_launch))
        checked = getattr(length, "checked_updates", 0)  # which have fewer micro steps
        warm_up = [trial.check_accumulation / trial.accumulation] * checked if checked else []
        warm_up += [share] * (length.warm_up - checked)
        warm_up[0] *= costs.first_update
        return timed_fields(trial, timed) | {
            "training_seconds": sum(warm_up) * level + sum(timed) * share + self._seconds_to_compile(trial, row),
            "losses": _LOSSES,
        }

    def _seconds_to_compile(self, trial, row):
        if not trial.knobs["compile"]:
            return 0
        is_cached = id(row) in self._compiled
        self._compiled.add(id(row))
        return self._costs.compiling / 4 if is_cached else self._costs.compiling


class _Executor:
    def __init__(self, machine, workers):
        self._machine, self._free_at = machine, [machine.now] * workers

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._machine.now = max(self._free_at)

    def map(self, call, items):
        for item in items:
            self._machine.now = heapq.heappop(self._free_at)
            try:
                yield call(item)
            finally:
                heapq.heappush(self._free_at, self._machine.now)
