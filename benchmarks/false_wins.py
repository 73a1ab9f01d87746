"""How often another config "clearly" beats the baseline when four configs are equally fast. It is simulated.

The product's own search and confirmation run on made-up launches, whose speeds differ only by noise. Half of the runs
have `--trials 4`, and half no budget. It also gives how often the interval holds the true speed-up, and what a
true gain takes to show.
"""

import argparse
import itertools
import math
import random
import statistics

import pandas as pd
from table import Table

from autotune.knobs.space import Space
from autotune.search.advisor import Advisor
from autotune.search.budget import Budget
from autotune.search.confirm import Confirmation
from autotune.search.course import Course
from autotune.search.trials import Trials
from autotune.spec.estimate import Estimate, Work
from autotune.spec.record import Record


def four_configs():
    return Space(Table("gpt2").setup, {"micro_batch": [1, 2, 4, 8]}, {}, {})


def alike(setup, knobs):
    """Stands in for a dry run. All configs are predicted to tie, by different work."""
    figures = {"peak_bytes": 1, "peak_phase": "backward", "phase_peak_bytes": {}, "made_of": {}, "host_peak_bytes": 0}
    return Estimate(knobs=knobs, work=Work(flops=knobs["micro_batch"]), predicted_seconds={"matmuls": 1}, **figures)


class Noisy:
    """A `Runner` on which every other config is `gain` faster than the baseline. Within a launch nothing varies."""

    slots, free_cores = 1, 0

    def __init__(self, space, noise, gain, seed):
        self._space, self._noise, self._gain, self._generator = space, noise, gain, random.Random(seed)

    def start(self, number, trial):
        speed = self._generator.lognormvariate(0, self._noise)
        if not self._space.is_baseline(trial.knobs):
            speed *= 1 + self._gain
        self._record = Record(
            number=number,
            status="ok",
            tokens_per_s=speed * trial.tokens_per_update,
            update_seconds=[1 / speed] * 3,
            extrapolated=trial.micro_steps_left_out > 0,
            losses=[6.0, 5.0],
            **trial.record_fields(),
        )

    def wait(self, seconds):
        return self._record


def simulate(space, noise, gain, seed, trials=None):
    advisor, records = Advisor(space, alike, lambda: 1), []
    Course(advisor, Trials(Noisy(space, noise, gain, seed), Budget(trials, None), records, lambda _: None)).run()
    confirmation = Confirmation(space, records)
    interval = confirmation.speed_up(confirmation.challenger)
    return {
        "won": confirmation.winner() is not confirmation.baseline,
        "covered": interval.low <= 1 + gain <= interval.high if interval else math.nan,
        "launches": sum(record.confirms for record in records),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=600)
    parser.add_argument("--first-seed", type=int, default=100_000)
    arguments = parser.parse_args()
    space, seeds = four_configs(), range(arguments.first_seed, arguments.first_seed + arguments.runs)
    for noise, gain in ((0.01, 0), (0.05, 0), (0.2, 0), (0.01, 0.05), (0.1, 0.5)):
        runs = pd.DataFrame(
            [simulate(space, noise, gain, seed, trials) for seed, trials in zip(seeds, itertools.cycle([4, None]))]
        )
        print(
            f"noise {noise:.0%}, gain {gain:.0%}: another config wins in {runs.won.mean():.1%}; the interval holds the "
            f"truth in {statistics.fmean(runs.covered.dropna()):.1%}; {runs.launches.mean():.1f} launches after the "
            f"search, at most {runs.launches.max()}",
            flush=True,
        )


if __name__ == "__main__":
    main()
