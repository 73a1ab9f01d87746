"""The informed sampler against Optuna's TPE and random search, on the recorded tables with their measured noise.

The score is all the time until a config within 5% of the table's best has run: trials, and dry runs on one core. Every
sampler goes through the product's own search, so all start with the baseline, have slow trials stopped early, are told
of constraints, and pay nothing for drawing a config again. The plain rivals make no dry runs.
"""

import argparse
import statistics

import optuna
import pandas as pd
from table import FOLDER, Replay, Table

from autotune.search.confirm import Confirmation
from autotune.spec.estimate import NoEstimate

NEAR = 0.95
SAMPLERS = {  # by name: what makes one from a seed
    "informed": lambda seed: "informed",
    "plain TPE": lambda seed: optuna.samplers.TPESampler(seed=seed),
    "plain random": lambda seed: "random",
}


class Reached(Exception):
    pass


class Racing(Replay):
    def start(self, number, trial):
        super().start(number, trial)
        if self.table.share_of_best(trial.knobs) >= NEAR:
            raise Reached


def race(table, method, seed):
    replay, reached = Racing(table, seed), False
    if method != "informed":
        replay.estimate = lambda setup, knobs: NoEstimate("this rival makes none")
    try:
        replay.search(trials=len(table.rows), seed=seed, confirm=False, sampler=SAMPLERS[method](seed))
    except Reached:
        reached = True
    return {
        "method": method,
        "s": replay.seconds,
        "of which dry runs": replay.dry_seconds,
        "trials": len(replay.history),
        "reached": reached,
    }


def unattended(table, seed):
    """With no budget given: what it launches before it stops by itself, and what it answers."""
    advisor, records, _ = Replay(table, seed).search(seed=seed)
    winner = Confirmation(advisor.space, records).winner().found
    return sum(record.launched and not record.confirms for record in records), table.share_of_best(winner.knobs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=sorted(path.stem for path in FOLDER.glob("*.json")))
    parser.add_argument("--methods", nargs="+", default=list(SAMPLERS))
    parser.add_argument("--seeds", type=int, default=30)
    parser.add_argument("--first-seed", type=int, default=1000, help="the search was designed on those below 1000")
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    for name in arguments.tables:
        table = Table(name)
        shares = [table.share_of_best(row["knobs"]) for row in table.rows.values()]
        near, median = sum(share >= NEAR for share in shares), statistics.median(filter(None, shares))
        print(f"\n{name}: {len(shares)} configs, {shares.count(0)} do not fit, {near} within 5% of the best")
        print(
            f"median config {median:.0%}; noise {table.between_runs:.0%} between runs, {table.within_runs:.0%} within"
        )
        rows = [race(table, method, seed) for method in arguments.methods for seed in seeds]
        results = pd.DataFrame(rows).groupby("method", sort=False)
        means = results.mean().assign(**{"median s": results["s"].median()})
        print(means.round(2).to_string())
        if "plain TPE" in means.index:
            ratios = means.loc["informed"] / means.loc["plain TPE"]
            print(f"informed over plain TPE: {ratios['s']:.2f} by means, {ratios['median s']:.2f} by medians")
        launches, answers = zip(*(unattended(table, seed) for seed in seeds), strict=True)
        print(
            f"with no budget: stops after {statistics.fmean(launches):.1f} launches, and answers with "
            f"{statistics.fmean(answers):.0%} of the best speed on average, {min(answers):.0%} at worst"
        )


if __name__ == "__main__":
    main()
