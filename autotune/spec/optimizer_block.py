"""The optimizer in a DeepSpeed config: which it is, writing another in its place, and the ops that it needs."""

from autotune.spec.base_config import TRAINER_LEARNING_RATE
from autotune.spec.data import Candidate, Config, get_key, set_key
from autotune.spec.knobs import OFFLOADS, applies
from autotune.spec.optimizers import ADAMW, ALGORITHMS, algorithm_info, algorithm_of
from autotune.spec.setup import Setup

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


def choose_optimizer(config: Config, candidate: Candidate, setup: Setup) -> None:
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
        config["optimizer"] = {"type": algorithm_info(name).title, "params": params}
    elif params:
        config[CLIENT_OPTIMIZER] = {"type": name, "params": params}


def _carried_over(config: Config, name: str) -> Config:
    """The settings of the config's optimizer that mean the same to the optimizer `name`."""
    if not (block := config.get("optimizer") or config.get(CLIENT_OPTIMIZER)):
        return {}
    was, params = optimizer_of(config), dict(get_key(block, "params", {}))
    if config.get("optimizer"):  # what a block leaves out is its class's default
        params.setdefault("weight_decay", _default_decay(config))
        if algorithm_of(was) == ADAMW:
            params.setdefault("lr", 1e-3)
    if was == name:
        return params
    are_adams = algorithm_info(was).takes_adams_betas and algorithm_info(name).takes_adams_betas
    return {key: params[key] for key in ("lr", "weight_decay", *("betas", "eps") * are_adams) if key in params}


def _default_decay(config: Config) -> float:
    """torch's AdamW decays by 0.01 unless told otherwise, and DeepSpeed's not at all."""
    is_decoupled = _block_type(config) == ADAMW or get_key(config, "optimizer.params.adam_w_mode", True)
    return 0.01 if optimizer_of(config) in TORCH_OPTIMIZERS and is_decoupled else 0.0


def _choose_adam(config: Config, name: str) -> None:
    was = optimizer_of(config)
    if name == was or (name, was) == ("adamw_cpu", "adamw_fused"):
        return
    params = {key: value for key, value in get_key(config, "optimizer.params", {}).items() if key not in _TORCH_ONLY}
    if (name in TORCH_OPTIMIZERS) != (was in TORCH_OPTIMIZERS):
        params.setdefault("weight_decay", _default_decay(config))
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
