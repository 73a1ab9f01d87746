"""Reads from a DeepSpeed config which optimizer it has, and which compiled ops that needs."""

from autotune.spec.data import Candidate, Config, get_key
from autotune.spec.deepspeed_keys import ZERO
from autotune.spec.optimizers import ADAMW, ALGORITHMS, optimizer_in

TRAINER_LEARNING_RATE = 5e-5
TORCH_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused")
# This key keeps the settings of an optimizer block that had to go, for its replacement. DeepSpeed ignores it.
CLIENT_OPTIMIZER = "client_optimizer"

ADAM_BUILDERS = ("FusedAdamBuilder", "CPUAdamBuilder")
BUILDERS = {  # by algorithm, and whether its state is offloaded
    ("adam", False): "FusedAdamBuilder",
    ("adam", True): "CPUAdamBuilder",
    ("lion", False): "FusedLionBuilder",
    ("lion", True): "CPULionBuilder",
    ("muon", False): "FusedAdamBuilder",  # for the parameters that are not matrices
    ("muon", True): "CPUAdamBuilder",
    ("lamb", False): "FusedLambBuilder",
    ("adagrad", True): "CPUAdagradBuilder",
}


def block_type(config: Config) -> str:
    """Gives the type of the config's optimizer block. Without a block the client passes one, taken to be AdamW."""
    return str(get_key(config, "optimizer.type", ADAMW)).lower()


def optimizer_is_a_knob(config: Config) -> bool:
    """Tells whether the `optimizer` knob has a value for the config's optimizer."""
    return block_type(config) in ("adam", ADAMW, *ALGORITHMS)


def optimizer_of(config: Config) -> str:
    """Gives the value of the `optimizer` knob that the config trains with."""
    if not config.get("optimizer"):
        client = str(get_key(config, f"{CLIENT_OPTIMIZER}.type"))
        return client if client in ALGORITHMS else "adamw_torch"
    if block_type(config) in ALGORITHMS:
        return block_type(config)
    if not get_key(config, "optimizer.params.torch_adam"):
        return "adamw_fused"
    return "adamw_torch_fused" if get_key(config, "optimizer.params.fused") else "adamw_torch"


def ops_needed(config: Config, candidate: Candidate) -> list[str]:
    """Names the builders of the DeepSpeed ops that a candidate loads. `config` is the one that was built for it."""
    state_device = get_key(config, f"{ZERO}.offload_optimizer.device", "none")
    parameter_device = get_key(config, f"{ZERO}.offload_param.device", "none")
    ops = []
    if "nvme" in (state_device, parameter_device):
        ops.append("AsyncIOBuilder")
    if _deepspeed_implements_optimizer(config, optimizer_in(candidate)):
        algorithm = block_type(config).removesuffix("w")  # Adam and AdamW share their ops
        builder = BUILDERS.get((algorithm, state_device != "none"))
        if builder:
            ops.append(builder)
    return ops


def _deepspeed_implements_optimizer(config: Config, name: str | None) -> bool:
    if name in TORCH_OPTIMIZERS:
        return False
    if name == "muon" and get_key(config, "optimizer.params.torch_adam"):
        return False
    if config.get("optimizer"):
        return True
    return name is not None and name not in ALGORITHMS  # a client can pass one of DeepSpeed's two Adams
