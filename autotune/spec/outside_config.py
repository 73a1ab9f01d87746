"""What a candidate needs that a DeepSpeed config cannot hold."""

import shlex

from autotune.spec.data import Candidate, Config, get_key
from autotune.spec.optimizer_block import CLIENT_OPTIMIZER
from autotune.spec.optimizers import CLIENT_CLASSES, as_arguments

_ADAM_MINI_TAKES = "model.named_parameters(), dim=config.hidden_size, n_heads=config.num_attention_heads"
_UNDER_ZERO = {
    "adafactor": "ZeRO gives Adafactor flat shards, so it keeps 4 bytes a parameter and does not factor its updates",
    "adam_mini": "use adam-mini 1.0.3, and set optimizer.world_size to the number of ranks: it counts one node's GPUs",
}


def outside_config(knobs: Candidate, ds_config: Config, environment: dict[str, str]) -> list[str]:
    steps = []
    if attention := knobs.get("attention"):
        steps.append(f'attention: load the model with attn_implementation="{attention}", and set use_cache=False')
    if knobs["zero_stage"] == 3:
        steps.append("start-up: hold an HfDeepSpeedConfig(config) while the model loads (the Trainer does)")
    if every := knobs["checkpointing"]:
        options = [f"every_n_layers={every}"] * (every is not True) + ["offload=True"] * bool(
            knobs["offload_activations"]
        )
        steps.append(f"checkpointing: model.activation_checkpointing_enable({', '.join(options)})")
    else:
        steps.append("checkpointing: off")
    steps.append("compile: engine.compile()" if knobs["compile"] else "compile: off")
    steps += [f"optimizer: {step}" for step in _optimizer_steps(knobs, ds_config)]
    if environment:
        variables = " ".join(f"{name}={shlex.quote(value)}" for name, value in environment.items())
        steps.append(f"environment: {variables}")
    return steps


def _optimizer_steps(knobs: Candidate, ds_config: Config) -> list[str]:
    name, steps = str(knobs.get("optimizer")), []
    if name == "muon":
        steps.append("pass none to deepspeed.initialize, which makes Muon from the config's optimizer block")
    elif "optimizer" in knobs and not ds_config.get("optimizer"):
        settings = get_key(ds_config, f"{CLIENT_OPTIMIZER}.params", {})
        module, class_name, fixed = CLIENT_CLASSES[name]
        first = _ADAM_MINI_TAKES if name == "adam_mini" else "parameters"
        # Without settings of the config's, the rate and the decay are the user's own.
        given = as_arguments(settings) if settings else ["lr=...", "weight_decay=..."]
        call = f"{module}.{class_name}({', '.join([first, *as_arguments(fixed), *given])})"
        steps.append(f"pass {call} to deepspeed.initialize")
    return steps + ([_UNDER_ZERO[name]] if name in _UNDER_ZERO and knobs["zero_stage"] else [])
