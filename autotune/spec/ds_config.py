"""From a DeepSpeed config to knobs, and from knobs to a DeepSpeed config."""

import copy

from autotune.spec.base_config import TRAINER_LEARNING_RATE
from autotune.spec.data import Candidate, Config, get_key, set_key
from autotune.spec.knobs import KNOBS, applies, in_elements
from autotune.spec.optimizers import ADAMW, ALGORITHMS, about, algorithm_of
from autotune.spec.setup import Setup

OFFLOADS = ("offload_optimizer", "offload_param")
TORCH_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused")
# Keeps the settings of an optimizer block that had to go, for the optimizer that replaces it. DeepSpeed ignores it.
CLIENT_OPTIMIZER = "client_optimizer"
_TORCH_ONLY = ("torch_adam", "fused", "foreach")
ADAM_BUILDERS = ("FusedAdamBuilder", "CPUAdamBuilder")
_BUILDERS = {  # by algorithm, and whether its state is offloaded
    ("adam", False): "FusedAdamBuilder",
    ("adam", True): "CPUAdamBuilder",
    ("lion", False): "FusedLionBuilder",
    ("lion", True): "CPULionBuilder",
    ("muon", False): "FusedAdamBuilder",  # for the parameters that are not matrices
    ("muon", True): "CPUAdamBuilder",
    ("lamb", False): "FusedLambBuilder",
    ("adagrad", True): "CPUAdagradBuilder",
}


def optimizer_is_a_knob(base: Config) -> bool:
    """Whether the knob has a value for the config's optimizer. Without an optimizer block, the client passes one."""
    return _block_type(base) in ("adam", ADAMW, *ALGORITHMS)


def _block_type(config: Config) -> str:
    return str(get_key(config, "optimizer.type", ADAMW)).lower()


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
        values["optimizer"] = optimizer_of(setup.base)
    return {name: value for name, value in values.items() if name not in setup.absent_knobs}


def optimizer_of(base: Config) -> str:
    if not base.get("optimizer"):
        client = get_key(base, f"{CLIENT_OPTIMIZER}.type")
        return str(client) if str(client) in ALGORITHMS else "adamw_torch"
    if _block_type(base) in ALGORITHMS:
        return _block_type(base)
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
        _choose_optimizer(config, candidate, setup)
    return config


def _prepare_stage_3(zero: Config, setup: Setup) -> None:
    if get_key(setup.base, "zero_optimization.stage") != 3:
        zero["stage3_gather_16bit_weights_on_model_save"] = True  # or saving writes no loadable weights
    if setup.facts.expert_blocks and "leaf_module" not in zero:
        # Ranks that route to different experts would gather different parameters, and hang.
        zero["leaf_module"] = {"classes": setup.facts.expert_blocks}


def _choose_optimizer(config: Config, candidate: Candidate, setup: Setup) -> None:
    name = str(candidate["optimizer"])
    algorithm, is_client = algorithm_of(name), not has_optimizer_block(candidate, setup)
    if is_client or algorithm != algorithm_of(optimizer_of(config)) or not config.get("optimizer"):
        _replace_block(config, name, is_client)
    if is_client:
        if name in ALGORITHMS and candidate["zero_stage"]:
            config["zero_allow_untested_optimizer"] = True
        if name != "adamw_cpu" and offloads_optimizer(candidate):
            config["zero_force_ds_cpu_optimizer"] = False
    elif algorithm == "muon":
        if not _can_load(algorithm, candidate, setup):
            set_key(config, "optimizer.params.torch_adam", True)
        if candidate["zero_stage"] == 3:  # it needs whole gradients, and DeepSpeed refuses it otherwise
            config["zero_optimization"]["reduce_scatter"] = False
    elif algorithm == ADAMW:
        _choose_adam(config, name)


def has_optimizer_block(candidate: Candidate, setup: Setup) -> bool:
    """Whether DeepSpeed makes the candidate's optimizer from the config. Otherwise the client passes it."""
    algorithm = algorithm_of(candidate["optimizer"])
    if algorithm == "muon":  # DeepSpeed marks the matrices for it only when the config names it
        return True
    if not setup.base.get("optimizer"):
        return False
    if algorithm == "lion":
        return _can_load(algorithm, candidate, setup)
    return algorithm in (ADAMW, _block_type(setup.base))


def _can_load(algorithm: str, candidate: Candidate, setup: Setup) -> bool:
    """Of DeepSpeed's op for it. On CPU ranks it either does not exist, or takes minutes to build."""
    hardware, offloaded = setup.hardware, offloads_optimizer(candidate)
    can_build = hardware.can_build_host_ops if offloaded else hardware.can_build_device_ops
    return can_build and not setup.on_cpu and _BUILDERS[algorithm, offloaded] not in hardware.broken_ops


def _replace_block(config: Config, name: str, is_client: bool) -> None:
    params = _carried_over(config, name)
    config.pop(CLIENT_OPTIMIZER, None)
    config.pop("optimizer", None)
    if not is_client:
        params = {"lr": TRAINER_LEARNING_RATE, "weight_decay": 0.0} | params
        config["optimizer"] = {"type": about(name).title, "params": params}
    elif params:
        config[CLIENT_OPTIMIZER] = {"type": name, "params": params}


def _carried_over(config: Config, name: str) -> Config:
    """The settings of the config's optimizer that mean the same to the optimizer `name`."""
    if not (block := config.get("optimizer") or config.get(CLIENT_OPTIMIZER)):
        return {}
    was, params = optimizer_of(config), dict(get_key(block, "params", {}))
    if config.get("optimizer"):  # what a block leaves out is its class's default
        is_decoupled = _block_type(config) == ADAMW or params.get("adam_w_mode", True)
        params.setdefault("weight_decay", 0.01 if was in TORCH_OPTIMIZERS and is_decoupled else 0.0)
        if algorithm_of(was) == ADAMW:
            params.setdefault("lr", 1e-3)
    if was == name:
        return params
    are_adams = about(was).takes_adams_betas and about(name).takes_adams_betas
    return {key: params[key] for key in ("lr", "weight_decay", *("betas", "eps") * are_adams) if key in params}


def _choose_adam(config: Config, name: str) -> None:
    was = optimizer_of(config)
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
    name = candidate.get("optimizer")
    is_made_without_deepspeed = not config.get("optimizer") and (name is None or name in ALGORITHMS)
    is_torchs = name in TORCH_OPTIMIZERS or (name == "muon" and get_key(config, "optimizer.params.torch_adam"))
    if is_made_without_deepspeed or is_torchs:
        return ops
    algorithm = str(get_key(config, "optimizer.type", "adam")).lower().removesuffix("w")
    builder = _BUILDERS.get((algorithm, offloads_optimizer(candidate)))
    return [*ops, builder] if builder else ops
