"""Our search against plain TPE and random search, on the recorded tables with their measured noise.

The score is the trial time until a config within 5% of the table's best has run. All three start with the baseline
and get short accumulation. TPE is told of out-of-memory trials as a constraint, and its repeats cost nothing.
"""

import argparse
import itertools
import random
import statistics
import warnings

import optuna
import pandas as pd
from table import FOLDER, SHORT_ACCUMULATION, Replay, Table

from autotune.knobs.build import build_trial
from autotune.search.confirm import Confirmation
from autotune.search.study import observation_of
from autotune.spec.trial import TrialLength

NEAR = 0.95
MAX_TPE_ASKS = 600


class Reached(Exception):
    pass


class Racing(Replay):
    def start(self, number, trial):
        super().start(number, trial)
        if self.table.share_of_best(trial.knobs) >= NEAR:
            raise Reached


def run_whole(replay, knobs):
    replay.start(0, build_trial(replay.table.setup, knobs, TrialLength(most_accumulation=SHORT_ACCUMULATION)))
    return replay.wait(0)


def ours(replay, seed):
    replay.search(trials=len(replay.table.rows), seed=seed, confirm=False)


def plain_tpe(replay, seed):
    space, seen = replay.table.space, {}
    searched = {name: values for name, values in space.values.items() if len(values) > 1}
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed))
    study.enqueue_trial({name: space.baseline[name] for name in searched})
    for _ in range(MAX_TPE_ASKS):
        trial = study.ask()
        knobs = space.nearest({name: trial.suggest_categorical(name, values) for name, values in searched.items()})
        if (identity := space.identity(knobs)) not in seen:
            seen[identity] = observation_of(run_whole(replay, knobs))
        trial.set_constraint("fits", seen[identity].violation)
        study.tell(trial, seen[identity].speed)


def random_search(replay, seed):
    others = [row["knobs"] for row in replay.table.rows.values() if row["knobs"] != replay.table.space.baseline]
    for knobs in itertools.chain([replay.table.space.baseline], random.Random(seed).sample(others, len(others))):
        run_whole(replay, knobs)


def race(table, method, seed):
    replay, reached = Racing(table, seed), False
    try:
        method(replay, seed)
    except Reached:
        reached = True
    return {
        "method": method.__name__,
        "trial s": replay.trial_seconds,
        "trials": len(replay.history),
        "dry-run s": replay.dry_seconds,
        "reached": reached,
    }


def unattended(table, seed):
    """With no budget given: where it stops by itself, and what it answers."""
    replay = Replay(table, seed)
    advisor, records, _ = replay.search(seed=seed)
    winner = Confirmation(advisor.space, records).winner().found
    return sum(r.launched and r.purpose == "search" for r in records), table.share_of_best(winner.knobs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=sorted(path.stem for path in FOLDER.glob("*.json")))
    parser.add_argument("--seeds", type=int, default=30)
    arguments = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.simplefilter("ignore")
    for name in arguments.tables:
        table, seeds = Table(name), range(arguments.seeds)
        shares = [table.share_of_best(row["knobs"]) for row in table.rows.values()]
        near, median = sum(share >= NEAR for share in shares), statistics.median(filter(None, shares))
        print(f"\n{name}: {len(shares)} configs, {shares.count(0)} do not fit, {near} within 5% of the best")
        print(
            f"median config {median:.0%}; noise {table.between_runs:.0%} between runs, {table.within_runs:.0%} within"
        )
        rows = [race(table, method, seed) for method in (ours, plain_tpe, random_search) for seed in seeds]
        results = pd.DataFrame(rows).groupby("method", sort=False)
        means = results.mean().assign(**{"median trial s": results["trial s"].median()})
        print(means.round(2).to_string())
        ratios = means.loc["ours"] / means.loc["plain_tpe"]
        print(f"ours over plain TPE: {ratios['trial s']:.2f} by means, {ratios['median trial s']:.2f} by medians")
        trials, answers = zip(*(unattended(table, seed) for seed in seeds), strict=True)
        print(
            f"with no budget: stops after {statistics.fmean(trials):.1f} trials, and answers with "
            f"{statistics.fmean(answers):.0%} of the best speed on average, {min(answers):.0%} at worst"
        )


if __name__ == "__main__":
    main()
