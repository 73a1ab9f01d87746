"""The seconds from a trial's launch to its first step: by cold interpreters, and by forks of a waiting server.

GPU ranks take the same routes as the CPU ranks here. What a GPU adds, such as its context and NCCL, no route saves.
"""

import argparse
import contextlib
import os
import statistics
import time
from pathlib import Path
from unittest import mock

from harness import open_harness

from autotune.inputs.command.script_job import surveyed
from autotune.inputs.command.words import read_command
from autotune.inputs.inputs import Inputs
from autotune.inputs.job import read_job
from autotune.knobs.build import build_trial
from autotune.launch import rank_servers
from autotune.launch.node import Node
from autotune.launch.rank_environment import RankEnvironment
from autotune.launch.sites import Site
from autotune.spec.trial import TrialLength
from autotune.tuning import demo
from autotune.tuning.local import read_launch
from autotune.tuning.survey import survey_script

SCRIPTS = Path(__file__).parents[1] / "trials/scripts"
# With a variable that torch reads as it loads, as many commands have.
COMMAND = (
    "NCCL_DEBUG=WARN python with_trainer.py --deepspeed ds_config.json --output_dir model "
    "--per_device_train_batch_size 1 --gradient_accumulation_steps 4"
)
ENDLESS = TrialLength(least_timed=10**6, most_timed=10**6)
COLD, FORKED, TORCH_ONLY = "cold", "forked", "forked with torch alone"  # the last where DeepSpeed starts CUDA


def make_trials(ranks):
    """Gives a trial of our own loop, and one of a Trainer script."""
    with open_harness(ranks) as harness:
        own = harness.space(model=demo.MODEL, seq_len=128, precision="fp32")
        inputs = Inputs.read(read_job(None, {"command": COMMAND}))
        launch = read_launch(harness.workers, read_command(COMMAND.split()), lambda: None)
        logs = harness.folder.path / "survey"
        script = survey_script(
            harness.pool, harness.workers, inputs, launch, harness.hardware, ranks, logs, lambda: None
        )
        inputs = surveyed(inputs, script, on_cpu=True)
        scripts = inputs.space(inputs.setup(script.survey.facts, harness.hardware, ranks))
    spaces = {"our own loop": own, "a script": scripts}
    return {name: build_trial(space.setup, space.baseline, ENDLESS) for name, space in spaces.items()}


def make_node(route):
    variables = os.environ | {rank_servers.COLD_START: "1" if route == COLD else "0"}
    return Node(RankEnvironment.of(Site.MACHINE, "cpu", 1, None, variables), [])


def imports_of(route):
    if route != TORCH_ONLY:
        return contextlib.nullcontext()
    torch_alone = rank_servers.FOR_SCRIPTS[:1]
    return mock.patch.multiple(rank_servers, FOR_SCRIPTS=torch_alone, FOR_OUR_LOOP=torch_alone)


def seconds_to_first_step(node, route, trial):
    started = time.perf_counter()
    with imports_of(route):
        node.start(trial, range(trial.gpus), None)
    while True:
        ranks = node.watch(0.01).ranks
        assert not any(rank.has_failed for rank in ranks), [rank.failure for rank in ranks]
        if all(rank.phase and rank.phase != "start_up" for rank in ranks):
            break
    seconds = time.perf_counter() - started
    node.stop()
    return seconds


def measure(trial, rounds):
    """Gives each route's seconds. A server's first launch, which waits for its imports, comes first."""
    nodes = {route: make_node(route) for route in (COLD, FORKED, TORCH_ONLY)}
    seconds = {route: [] for route in nodes}
    try:
        for _ in range(1 + rounds):
            for route, node in nodes.items():
                seconds[route].append(seconds_to_first_step(node, route, trial))
    finally:
        for node in nodes.values():
            node.close()
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--ranks", type=int, default=2)
    options = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.chdir(SCRIPTS)

    print("| workload | route | median | range | saved | first launch, with the server's imports |")
    print("|---|---|---|---|---|---|")
    for name, trial in make_trials(options.ranks).items():
        seconds = measure(trial, options.rounds)
        cold = statistics.median(seconds[COLD][1:])
        for route, (first, *later) in seconds.items():
            median = statistics.median(later)
            spread = f"{min(later):.2f} to {max(later):.2f} s"
            print(
                f"| {name} | {route} | {median:.2f} s | {spread} | {cold - median:.2f} s | {first:.2f} s |", flush=True
            )


if __name__ == "__main__":
    main()
