"""A DeepSpeed config and Trainer arguments that agree. LLaMA-Factory and Axolotl are built on the Trainer too."""

from autotune.report.export.winner import Winner
from autotune.spec.base_config import FILLED_KEYS, stated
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
_ARGUMENTS = {"lr": "learning_rate", "eps": "adam_epsilon", "weight_decay": "weight_decay"}


def optimizer_argument(winner: Winner) -> str | None:
    """The Trainer's name for the optimizer that it must make, if it has one."""
    return _OPTIMIZERS.get(winner.client_optimizer or "")


def agreeing(winner: Winner) -> tuple[Config, Config]:
    """The config, and the arguments for precision and for what is learned. The Trainer refuses any that differ."""
    config = winner.config(FILLED_KEYS)
    if winner.client_optimizer:
        config["zero_force_ds_cpu_optimizer"] = winner.client_optimizer == "adamw_cpu"
    arguments: Config = {name: winner.setup.precision == name for name in ("bf16", "fp16")}
    if (clipping := stated(config, "gradient_clipping")) is not None:
        arguments["max_grad_norm"] = clipping
    params = stated(config, "optimizer.params") or winner.client_settings
    arguments |= {name: params[key] for key, name in _ARGUMENTS.items() if params.get(key, "auto") != "auto"}
    if isinstance(betas := params.get("betas"), list):
        arguments |= dict(zip(("adam_beta1", "adam_beta2"), betas, strict=False))
    return config, arguments | _schedule_arguments(config)


def _schedule_arguments(config: Config) -> Config:
    """Leaves "auto" in `config` wherever the Trainer would work out another value from the same argument."""
    arguments: Config = {}
    rates = {key: rate for key in _RATE_KEYS if (rate := stated(config, key)) is not None}
    for key, rate in rates.items():
        if rate != arguments.setdefault("learning_rate", rate):
            set_key(config, key, "auto")
    for key, name in (("warmup_num_steps", "warmup_steps"), ("total_num_steps", "max_steps")):
        if (steps := stated(config, f"scheduler.params.{key}")) is not None:
            arguments[name] = int(steps)
            set_key(config, f"scheduler.params.{key}", "auto")
    return arguments


def cautions(winner: Winner, arguments: Config) -> list[str]:
    said = []
    if "max_steps" in arguments:
        said.append(f"max_steps is {arguments['max_steps']}, because the Trainer holds it to the schedule's length.")
    if winner.has_optimizer_block:
        said.append("DeepSpeed makes the optimizer from its config, so biases and norms get weight decay too.")
    return said
