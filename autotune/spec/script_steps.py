"""What the user must change in their own command or script to train with a candidate."""

import json
import shlex

from autotune.spec.data import Candidate, Config
from autotune.spec.outside_config import outside_config
from autotune.spec.workload import Survey

_WHERE_THE_CONFIG_GOES = {
    "trainer": "--deepspeed",
    "accelerate": "deepspeed_config_file in the Accelerate config (with no other DeepSpeed key), or to DeepSpeedPlugin",
    "deepspeed": "deepspeed.initialize",
}


def script_steps(survey: Survey, knobs: Candidate, ds_config: Config, environment: dict[str, str]) -> list[str]:
    changed = {name for name, value in survey.knobs.items() if knobs.get(name, value) != value}
    if "offload_activations" in changed:
        changed.add("checkpointing")
    steps = [f"config: give ds_config.json to {_WHERE_THE_CONFIG_GOES[survey.framework]}"]
    if survey.framework == "trainer":
        steps.append(f"Trainer arguments: {shlex.join(_trainer_arguments(knobs, ds_config, changed))}")
        changed &= {"attention"}
    general = outside_config(knobs, ds_config, environment)
    return steps + [step for step in general if step.partition(":")[0] in {*changed, "environment"}]


def _trainer_arguments(knobs: Candidate, ds_config: Config, changed: set[str]) -> list[str]:
    arguments = {
        "per_device_train_batch_size": knobs["micro_batch"],
        "gradient_accumulation_steps": ds_config["gradient_accumulation_steps"],
    }
    if "checkpointing" in changed:
        arguments["activation_checkpointing"] = bool(every := knobs["checkpointing"])
        if int(every) > 1 or knobs.get("offload_activations"):
            options = {"every_n_layers": int(every), "offload": bool(knobs.get("offload_activations"))}
            arguments["activation_checkpointing_kwargs"] = json.dumps(options)
    if "compile" in changed:
        arguments["torch_compile"] = True
    if "optimizer" in changed and knobs["optimizer"] != "adamw_cpu":  # which offload brings by itself
        arguments["optim"] = knobs["optimizer"]
    return [word for name, value in arguments.items() for word in (f"--{name}", str(value))]
