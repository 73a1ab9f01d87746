"""What the reader should do with an answer. Every answer says this before its evidence.

The terminal names files by their paths. A page travels with its folder, so there `folder` is None.
"""

import shlex
from pathlib import Path

from autotune.knobs.registry import KNOBS, show_value
from autotune.report.baseline import THE_USERS, baseline_name
from autotune.spec.outcome import Best, Outcome
from autotune.spec.prediction import EstimateAnswer, PlanAnswer
from autotune.spec.remedy import Remedy
from autotune.spec.setup import Setup
from autotune.spec.stop import OUT_OF_TIME, StopCause

TITLE = "What to do"
COMMAND_INDENT = "  "  # a line that starts with this is a command to copy
NO_ADVICE = "Try more GPUs (--gpus), a shorter sequence (--seq-len), or offloading (--space low_memory)."
_GO_ON = "This run did not finish. Run the same command again, and it goes on from its last trial."
_MORE_TIME = "Run the same command again with more --time. It keeps the trials that have finished."
_FIX_IT = "Fix the cause of the failure, and run the same command again."
_FRAMEWORKS = "trainer, deepspeed, accelerate, lightning, llama-factory or axolotl"


def after_a_run(outcome: Outcome, folder: Path | None) -> list[str]:
    """Says which file to train with and which command to run next, or else how to get an answer."""
    steps = [_GO_ON] if outcome.status == "interrupted" else []
    if outcome.status == "failed":
        is_out_of_time = OUT_OF_TIME.intersection(outcome.stop_causes)
        steps.append(_MORE_TIME if is_out_of_time else _FIX_IT)
    best, setup = outcome.best, outcome.setup
    if not best or not setup:
        return steps
    if StopCause.KILLED in outcome.stop_causes:  # then no ds_config.json has been written
        return [*steps, *on_a_stand_in_rate(outcome.stand_in_keys)]
    steps += _how_to_train(outcome, best, setup, folder)
    if not best.confirmed:
        steps.append("The config is not confirmed, so watch its memory in your first optimizer steps.")
    return steps


def _how_to_train(outcome: Outcome, best: Best, setup: Setup, folder: Path | None) -> list[str]:
    file = _path_of("ds_config.json", folder)
    on_the_rate = on_a_stand_in_rate(outcome.stand_in_keys)
    if setup.script:
        if keeps_the_command(outcome):
            return ["Keep your command and your config as they are."]
        export = _export_command("command", folder)
        return ["To get your own command and files with the changes below, run:", export, *on_the_rate]
    if _baseline_stays(outcome) and baseline_name(setup, best.knobs) == THE_USERS:
        first = f"Keep your config. The DeepSpeed config that ran is {file}"
    else:
        first = f"Train with this DeepSpeed config: {file}"
    export_hint = f"For your framework's own settings ({_FRAMEWORKS}), run:"
    return [first, *on_the_rate, export_hint, _export_command("trainer", folder)]


def keeps_the_command(outcome: Outcome) -> bool:
    """Tells whether the user's own script, with its own DeepSpeed config, is the answer."""
    script = outcome.setup.script if outcome.setup else None
    return bool(script and not script.survey.has_no_config and _baseline_stays(outcome))


def _baseline_stays(outcome: Outcome) -> bool:
    return bool(outcome.best and outcome.baseline and outcome.best.knobs == outcome.baseline.knobs)


def _export_command(framework: str, folder: Path | None) -> str:
    if folder is None:
        return f"{COMMAND_INDENT}autotune export . --for {framework}  # in the run's folder"
    return f"{COMMAND_INDENT}autotune export {shlex.quote(str(folder))} --for {framework}"


def _path_of(name: str, folder: Path | None) -> str:
    return str(folder / name) if folder else name


def on_a_stand_in_rate(keys: list[str]) -> list[str]:
    """Warns of a learning rate that the user did not choose, if these keys hold one."""
    if not keys:
        return []
    return [f"The config's learning rate is only a stand-in. Put your own in {' and '.join(keys)}."]


def after_a_plan(plan: PlanAnswer, folder: Path | None) -> list[str]:
    """Says which GPUs and which file to start with, and how to measure them."""
    if not plan.shortlist:
        return []
    setup = plan.setup
    where = setup.describe_devices()
    if plan.find == "seq_len":
        where += f" at sequence length {plan.seq_len}"
    return [
        f"On {where}, start with this DeepSpeed config: {_path_of('planned_ds_config.json', folder)}",
        *on_a_stand_in_rate(plan.stand_in_keys),
        "On that machine, `autotune run` with the same job measures the configs, and confirms the fastest.",
    ]


def after_an_estimate(estimate: EstimateAnswer) -> list[str]:
    """Says how to go on from a config that is not too large. For one that is, the advice says so."""
    if estimate.fits is None:
        return ["Give --gpu or --memory to learn whether this config fits."]
    if not estimate.fits:
        return []
    if estimate.tight or estimate.left_out:
        return ["Check this config with `autotune run` on the real machine before you rely on it."]
    return ["You can use this config as it is. `autotune plan` looks for a faster one, and needs no GPU either."]


def how_to_apply(remedies: list[Remedy]) -> list[str]:
    """Says how to try the knobs that the advice names, and what a DeepSpeed config calls them."""
    values = {name: value for remedy in reversed(remedies) for name, value in remedy.knobs.items() if not remedy.job}
    if not values:
        return []
    name, value = next(iter(values.items()))
    lines = [f"To try one of these settings, add it to your command, as in --set {name}={show_value(value)}."]
    keys = [f"{name} is {knob.key}" for name, knob in KNOBS.items() if name in values and knob.key]
    if keys:
        lines.append(f"In a DeepSpeed config, {', and '.join(keys)}.")
    return lines
