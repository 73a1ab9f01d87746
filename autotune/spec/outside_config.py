"""What a candidate needs that a DeepSpeed config cannot hold."""

import shlex

from autotune.spec.data import Candidate, Config

_CLIENT_OPTIMIZERS = {
    "adamw_torch": "torch.optim.AdamW(parameters, ...)",
    "adamw_torch_fused": "torch.optim.AdamW(parameters, fused=True, ...)",
    "adamw_fused": "deepspeed.ops.adam.FusedAdam(parameters, ...)",
    "adamw_cpu": "deepspeed.ops.adam.DeepSpeedCPUAdam(parameters, ...)",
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
    if "optimizer" in knobs and not ds_config.get("optimizer"):
        steps.append(f"optimizer: pass {_CLIENT_OPTIMIZERS[str(knobs['optimizer'])]} to deepspeed.initialize")
    if environment:
        variables = " ".join(f"{name}={shlex.quote(value)}" for name, value in environment.items())
        steps.append(f"environment: {variables}")
    return steps
