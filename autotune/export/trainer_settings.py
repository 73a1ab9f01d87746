"""A DeepSpeed config and Trainer arguments that agree. LLaMA-Factory and Axolotl are built on the Trainer too."""

from autotune.export.winner import Winner
from autotune.inputs.base.base_config import FILLED_KEYS, stated
from autotune.spec.data import Config, set_key

_OPTIMIZERS = {
    "adamw_torch": "adamw_torch",
    "adamw_torch_fused": "adamw_torch_fused",
    "adamw_cpu": "adamw_torch",  # under offload, Accelerate puts DeepSpeed's CPU Adam in its place
    "adafactor": "adafactor",
    "adamw_8bit": "adamw_bnb_8bit",
    "lion": "lion_32bit",
}
_RATE_KEYS = ("scheduler.params.warmup_max_lr", "optimizer.params.lr")  # a schedule overrides the optimizer's rate
_OPTIMIZER_ARGUMENTS = {"lr": "learning_rate", "eps": "adam_epsilon", "weight_decay": "weight_decay"}
_STEP_ARGUMENTS = {"scheduler.params.warmup_num_steps": "warmup_steps", "scheduler.params.total_num_steps": "max_steps"}


def optimizer_argument(winner: Winner) -> str | None:
    """Gives the Trainer's name for the optimizer that it must make, if it has one."""
    return _OPTIMIZERS.get(winner.client_optimizer or "")


def agreeing(winner: Winner) -> tuple[Config, Config]:
    """Gives the config, and the arguments for precision and for what is learned.

    The Trainer refuses an argument that differs from the config.
    """
    config = winner.config(FILLED_KEYS)
    if winner.client_optimizer:
        config["zero_force_ds_cpu_optimizer"] = winner.client_optimizer == "adamw_cpu"
    precision = winner.setup.precision
    arguments: Config = {"bf16": precision == "bf16", "fp16": precision == "fp16"}
    clipping = stated(config, "gradient_clipping")
    if clipping is not None:
        arguments["max_grad_norm"] = clipping
    arguments |= _optimizer_arguments(stated(config, "optimizer.params") or winner.client_settings)
    arguments |= _schedule_arguments(config)
    return config, arguments


def _optimizer_arguments(params: Config) -> Config:
    arguments: Config = {}
    for key, name in _OPTIMIZER_ARGUMENTS.items():
        if params.get(key, "auto") != "auto":
            arguments[name] = params[key]
    betas = params.get("betas")
    if isinstance(betas, list):
        arguments.update(zip(("adam_beta1", "adam_beta2"), betas, strict=False))
    return arguments


def _schedule_arguments(config: Config) -> Config:
    """Leaves "auto" in `config` wherever the Trainer would work out another value from the same argument."""
    arguments: Config = {}
    for key in _RATE_KEYS:
        rate = stated(config, key)
        if rate is None:
            continue
        if "learning_rate" not in arguments:
            arguments["learning_rate"] = rate
        elif rate != arguments["learning_rate"]:
            set_key(config, key, "auto")
    for key, name in _STEP_ARGUMENTS.items():
        steps = stated(config, key)
        if steps is not None:
            arguments[name] = int(steps)
            set_key(config, key, "auto")
    return arguments


def cautions(winner: Winner, arguments: Config) -> list[str]:
    """Says where the Trainer will do something that the user may not expect."""
    found = []
    if "max_steps" in arguments:
        found.append(f"max_steps is {arguments['max_steps']}, because the Trainer holds it to the schedule's length.")
    if winner.has_optimizer_block:
        found.append("DeepSpeed makes the optimizer from its config, so biases and norms get weight decay too.")
    return found
