"""From a DeepSpeed config to knobs, and from knobs to a DeepSpeed config."""

import copy

from autotune.spec.data import Candidate, Config, get_key, set_key
from autotune.spec.knobs import KNOBS, applies, in_elements
from autotune.spec.setup import Setup

OFFLOADS = ("offload_optimizer", "offload_param")
TORCH_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused")
_TORCH_ONLY = ("torch_adam", "fused", "foreach")
ADAM_BUILDERS = ("FusedAdamBuilder", "CPUAdamBuilder")
_BUILDERS = {  # by algorithm, and whether its state is offloaded
    ("adam", False): "FusedAdamBuilder",
    ("adam", True): "CPUAdamBuilder",
    ("lion", False): "FusedLionBuilder",
    ("lion", True): "CPULionBuilder",
    ("lamb", False): "FusedLambBuilder",
    ("adagrad", True): "CPUAdagradBuilder",
}


def optimizer_is_a_knob(base: Config) -> bool:
    """Only Adam has several implementations. Without an optimizer block, the client passes AdamW."""
    return str(get_key(base, "optimizer.type", "adamw")).lower() in ("adam", "adamw")


def knobs_of_base(setup: Setup) -> Candidate:
    """The base config's value for every knob, whether or not it applies."""
    values: Candidate = {}
    for knob in KNOBS.values():
        value = get_key(setup.base, knob.key, knob.default) if knob.key else knob.default
        if value is not None:
            values[knob.name] = in_elements(value, setup)
    values.setdefault("overlap_comm", values["zero_stage"] == 3)
    if setup.facts.attentions:
        values["attention"] = setup.facts.attentions[0]
    if optimizer_is_a_knob(setup.base):
        values["optimizer"] = _optimizer_of(setup.base)
    return {name: value for name, value in values.items() if name not in setup.absent_knobs}


def _optimizer_of(base: Config) -> str:
    if not base.get("optimizer"):
        return "adamw_torch"
    if get_key(base, "optimizer.params.torch_adam"):
        return "adamw_torch_fused" if get_key(base, "optimizer.params.fused") else "adamw_torch"
    return "adamw_fused"


def offloads_optimizer(candidate: Candidate) -> bool:
    return applies("offload_optimizer", candidate) and candidate.get("offload_optimizer", "none") != "none"


def build_config(setup: Setup, candidate: Candidate) -> Config:
    """The base config with the candidate's knobs in it, ready for `deepspeed.initialize`."""
    config = copy.deepcopy(setup.base)
    for name, value in candidate.items():
        if (key := KNOBS[name].key) and name not in OFFLOADS:
            set_key(config, key, value)
    config["train_batch_size"] = setup.global_batch
    config["gradient_accumulation_steps"] = setup.device_batch // int(candidate["micro_batch"])
    zero = config["zero_optimization"]
    for name in OFFLOADS:
        # One left on under a stage that ignores it would still change the optimizer that DeepSpeed picks.
        device = candidate.get(name, "none")
        if device != "none" or zero.get(name):
            set_key(zero, f"{name}.device", device)
        if device == "nvme":
            set_key(zero, f"{name}.nvme_path", setup.nvme_path)
    if candidate["zero_stage"] == 3:
        _prepare_stage_3(zero, setup)
    elif zero.get("offload_optimizer"):
        zero["offload_optimizer"].pop("ratio", None)  # DeepSpeed refuses partial offload in lower stages
    if "optimizer" in candidate:
        _choose_optimizer(config, candidate)
    return config


def _prepare_stage_3(zero: Config, setup: Setup) -> None:
    if get_key(setup.base, "zero_optimization.stage") != 3:
        zero["stage3_gather_16bit_weights_on_model_save"] = True  # or saving writes no loadable weights
    if setup.facts.expert_blocks and "leaf_module" not in zero:
        # Ranks that route to different experts would gather different parameters, and hang.
        zero["leaf_module"] = {"classes": setup.facts.expert_blocks}


def _choose_optimizer(config: Config, candidate: Candidate) -> None:
    name = candidate["optimizer"]
    if not config.get("optimizer"):
        if name in TORCH_OPTIMIZERS and offloads_optimizer(candidate):
            config["zero_force_ds_cpu_optimizer"] = False
        return
    was = _optimizer_of(config)
    if name == was or (name, was) == ("adamw_cpu", "adamw_fused"):
        return
    params = {key: value for key, value in get_key(config, "optimizer.params", {}).items() if key not in _TORCH_ONLY}
    if (name in TORCH_OPTIMIZERS) != (was in TORCH_OPTIMIZERS):
        # torch's AdamW decays by 0.01 unless told otherwise, and DeepSpeed's not at all.
        decoupled = config["optimizer"]["type"].lower() == "adamw" or params.get("adam_w_mode", True)
        params.setdefault("weight_decay", 0.01 if was in TORCH_OPTIMIZERS and decoupled else 0.0)
    if name in TORCH_OPTIMIZERS:
        params["torch_adam"] = True
    if name == "adamw_torch_fused":
        params["fused"] = True
    config["optimizer"]["params"] = params


def ops_needed(config: Config, candidate: Candidate) -> list[str]:
    """The builders of the DeepSpeed ops that this candidate loads."""
    ops = ["AsyncIOBuilder"] if any(candidate.get(name) == "nvme" for name in OFFLOADS) else []
    is_the_scripts_own = "optimizer" not in candidate and not config.get("optimizer")
    if is_the_scripts_own or candidate.get("optimizer") in TORCH_OPTIMIZERS:
        return ops
    algorithm = str(get_key(config, "optimizer.type", "adam")).lower().removesuffix("w")
    builder = _BUILDERS.get((algorithm, offloads_optimizer(candidate)))
    return [*ops, builder] if builder else ops
