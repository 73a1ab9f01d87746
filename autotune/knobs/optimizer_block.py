"""Writes a candidate's optimizer into a DeepSpeed config, or says how the client must pass it."""

from autotune.knobs.families.offload import OFFLOAD_OPTIMIZER
from autotune.knobs.families.zero import ZERO_STAGE
from autotune.spec.data import Candidate, Config, get_key, set_key
from autotune.spec.deepspeed_keys import ZERO
from autotune.spec.optimizer_config import (
    BUILDERS,
    CLIENT_OPTIMIZER,
    TORCH_OPTIMIZERS,
    TRAINER_LEARNING_RATE,
    block_type,
    optimizer_of,
)
from autotune.spec.optimizers import (
    ADAMW,
    ALGORITHMS,
    CLIENT_CLASSES,
    OPTIMIZER_KNOB,
    algorithm_in,
    algorithm_info,
    algorithm_of,
    as_arguments,
)
from autotune.spec.setup import Setup

_TORCH_ONLY_PARAMS = ("torch_adam", "fused", "foreach")
_ADAMS_DEFAULT_RATE = 1e-3  # in torch and in DeepSpeed
_TORCHS_DEFAULT_DECAY = 0.01
_ADAM_MINI_TAKES = "model.named_parameters(), dim=config.hidden_size, n_heads=config.num_attention_heads"
_CAUTIONS_UNDER_ZERO = {
    "adafactor": "ZeRO gives Adafactor flat shards, so it keeps 4 bytes a parameter and does not factor its updates",
    "adam_mini": "use adam-mini 1.0.3, and set optimizer.world_size to the number of ranks: it counts one node's GPUs",
}


def write_optimizer(config: Config, candidate: Candidate, setup: Setup) -> None:
    """Changes `config`, a copy of the base config, so that it trains with the candidate's optimizer."""
    name, algorithm, stage = str(candidate[OPTIMIZER_KNOB]), algorithm_in(candidate), ZERO_STAGE.of(candidate)
    if not has_optimizer_block(candidate, setup):
        _leave_to_client(config, name)
        if name in ALGORITHMS and stage > 0:
            config["zero_allow_untested_optimizer"] = True
        if name != "adamw_cpu" and OFFLOAD_OPTIMIZER.is_on(candidate):
            config["zero_force_ds_cpu_optimizer"] = False
        return
    if not config.get("optimizer") or algorithm != algorithm_of(optimizer_of(config)):
        _replace_block(config, name)
    if algorithm == ADAMW:
        _choose_adam(config, name)
    if algorithm == "muon":
        if not _can_load_op(algorithm, candidate, setup):
            set_key(config, "optimizer.params.torch_adam", True)
        if stage == 3:  # it needs whole gradients, and DeepSpeed refuses it otherwise
            config[ZERO]["reduce_scatter"] = False


def has_optimizer_block(candidate: Candidate, setup: Setup) -> bool:
    """Tells whether DeepSpeed makes the candidate's optimizer from the config. Otherwise the client passes it."""
    algorithm = algorithm_in(candidate)
    if algorithm == "muon":  # DeepSpeed marks the matrices for it only when the config names it
        return True
    if not setup.base.get("optimizer"):
        return False
    if algorithm == "lion":
        return _can_load_op(algorithm, candidate, setup)
    return algorithm in (ADAMW, block_type(setup.base))


def client_steps(candidate: Candidate, config: Config) -> list[str]:
    """Says what the user's script must do about the optimizer."""
    name, steps = str(candidate[OPTIMIZER_KNOB]), []
    if name == "muon":
        steps.append("pass none to deepspeed.initialize, which makes Muon from the config's optimizer block")
    elif not config.get("optimizer"):
        steps.append(f"pass {_constructor_call(name, config)} to deepspeed.initialize")
    if name in _CAUTIONS_UNDER_ZERO and ZERO_STAGE.of(candidate) > 0:
        steps.append(_CAUTIONS_UNDER_ZERO[name])
    return steps


def _constructor_call(name: str, config: Config) -> str:
    client = CLIENT_CLASSES[name]
    first = _ADAM_MINI_TAKES if name == "adam_mini" else "parameters"
    # Where the config has no settings, the rate and the decay are the user's own.
    settings = as_arguments(get_key(config, f"{CLIENT_OPTIMIZER}.params", {})) or ["lr=...", "weight_decay=..."]
    arguments = ", ".join([first, *as_arguments(client.arguments), *settings])
    return f"{client.module}.{client.name}({arguments})"


def _can_load_op(algorithm: str, candidate: Candidate, setup: Setup) -> bool:
    """Tells whether DeepSpeed's op for the algorithm can be used."""
    if setup.on_cpu:  # there it either does not exist, or takes minutes to build
        return False
    hardware, is_offloaded = setup.hardware, OFFLOAD_OPTIMIZER.is_on(candidate)
    can_build = hardware.can_build_host_ops if is_offloaded else hardware.can_build_device_ops
    return can_build and BUILDERS[algorithm, is_offloaded] not in hardware.broken_ops


def _leave_to_client(config: Config, name: str) -> None:
    params = _take_params(config, name)
    if params:
        config[CLIENT_OPTIMIZER] = {"type": name, "params": params}


def _replace_block(config: Config, name: str) -> None:
    params = {"lr": TRAINER_LEARNING_RATE, "weight_decay": 0.0} | _take_params(config, name)
    config["optimizer"] = {"type": algorithm_info(name).title, "params": params}


def _take_params(config: Config, name: str) -> Config:
    """Removes the config's optimizer, and gives those of its settings that mean the same to the optimizer `name`."""
    old_name, params = optimizer_of(config), _stated_and_default_params(config)
    config.pop(CLIENT_OPTIMIZER, None)
    config.pop("optimizer", None)
    if old_name == name:
        return params
    shared = ["lr", "weight_decay"]
    if algorithm_info(old_name).takes_adams_betas and algorithm_info(name).takes_adams_betas:
        shared += ["betas", "eps"]
    return {key: params[key] for key in shared if key in params}


def _stated_and_default_params(config: Config) -> Config:
    if not config.get("optimizer"):
        return dict(get_key(config, f"{CLIENT_OPTIMIZER}.params", {}))
    # What a block leaves out is its class's default, which another class need not share.
    params = dict(get_key(config, "optimizer.params", {}))
    params.setdefault("weight_decay", _default_decay(config))
    if algorithm_of(optimizer_of(config)) == ADAMW:
        params.setdefault("lr", _ADAMS_DEFAULT_RATE)
    return params


def _default_decay(config: Config) -> float:
    """Gives the decay of a block that states none. torch's AdamW has one, and DeepSpeed's has none."""
    is_decoupled = block_type(config) == ADAMW or get_key(config, "optimizer.params.adam_w_mode", True)
    return _TORCHS_DEFAULT_DECAY if optimizer_of(config) in TORCH_OPTIMIZERS and is_decoupled else 0.0


def _choose_adam(config: Config, name: str) -> None:
    old_name = optimizer_of(config)
    if name == old_name or (name, old_name) == ("adamw_cpu", "adamw_fused"):  # one block serves DeepSpeed's two
        return
    old_params = get_key(config, "optimizer.params", {})
    params = {key: value for key, value in old_params.items() if key not in _TORCH_ONLY_PARAMS}
    if (name in TORCH_OPTIMIZERS) != (old_name in TORCH_OPTIMIZERS):
        params.setdefault("weight_decay", _default_decay(config))
    if name in TORCH_OPTIMIZERS:
        params["torch_adam"] = True
    if name == "adamw_torch_fused":
        params["fused"] = True
    config["optimizer"]["params"] = params
