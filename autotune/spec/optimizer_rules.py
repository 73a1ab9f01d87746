"""Where the optimizer algorithms cannot run, and what would work in their place."""

import math
import re

from autotune.spec.data import Candidate, get_key
from autotune.spec.knobs import divisors
from autotune.spec.optimizer_block import has_optimizer_block, offloads_optimizer
from autotune.spec.optimizers import ADAMW, ALGORITHMS, algorithm_info, install_command
from autotune.spec.setup import Setup

_FIRST_ADAM_MINI_THAT_NEEDS_CUDA, _FIRST_ADAM_MINI_THAT_NEEDS_MATRICES = (1, 0, 4), (1, 0, 5)
_FIRST_BITSANDBYTES_FOR_THE_HOST = (0, 50)
_MOST_FOR_BITSANDBYTES = 2**31 - 1  # its GPU kernels take a tensor's size as a 32-bit integer


def why_not_algorithm(candidate: Candidate, setup: Setup) -> str | None:
    if not (reason := _obstacle(candidate, setup)):
        return None
    others = [name for name in ALGORITHMS if not _obstacle(candidate | {"optimizer": name}, setup)]
    return f"{reason}. These optimizers also work here: {', '.join([ADAMW, *others])} (add them with --optimizers)"


def needs_package(candidate: Candidate, setup: Setup) -> bool:
    return bool(algorithm_info(candidate.get("optimizer")).package) and not has_optimizer_block(candidate, setup)


def _obstacle(candidate: Candidate, setup: Setup) -> str | None:
    name = candidate.get("optimizer")
    if name not in ALGORITHMS:
        return None
    is_partial = get_key(setup.base, "zero_optimization.offload_optimizer.ratio", 1) != 1
    if is_partial and candidate["zero_stage"] == 3 and offloads_optimizer(candidate):
        return (
            f"optimizer={name} cannot be offloaded in part, which DeepSpeed does only for its own Adam. "
            "Use offload_optimizer=none, or remove offload_optimizer.ratio from the base config"
        )
    if name == "adam_mini":
        return _why_not_adam_mini(candidate, setup)
    if name == "muon":
        return _why_not_muon(candidate, setup)
    return _why_not_bitsandbytes(candidate, setup) if needs_package(candidate, setup) else None


def _why_not_adam_mini(candidate: Candidate, setup: Setup) -> str | None:
    version, ranks = setup.hardware.versions.get("adam-mini", ""), setup.gpus
    downgrade = f"Get version 1.0.3 with {install_command('adam_mini')}"
    if setup.on_cpu and _numbers(version) >= _FIRST_ADAM_MINI_THAT_NEEDS_CUDA:
        return f"optimizer=adam_mini in version {version} needs a GPU. {downgrade}"
    if candidate["zero_stage"] == 0:
        return None
    if _numbers(version) >= _FIRST_ADAM_MINI_THAT_NEEDS_MATRICES:
        return (
            f"optimizer=adam_mini in version {version} needs whole matrices, and ZeRO gives it flat shards. "
            f"{downgrade}, or use zero_stage=0"
        )
    if (heads := _common_heads(setup)) and heads % ranks:
        *fewer, most = map(str, divisors(heads))
        counts = f"{', '.join(fewer)} or {most} ranks" if fewer else "1 rank"
        return (
            f"optimizer=adam_mini needs whole heads in each ZeRO shard, and {ranks} ranks do not divide this model's "
            f"{setup.facts.attention_heads} attention heads and {setup.facts.key_value_heads} key-value heads. "
            f"It works under zero_stage 1 to 3 on {counts}, or on {ranks} ranks with zero_stage=0. "
            "In your own script, `optimizer.wqk_names = {}` makes it run too, without a rate for each head"
        )
    sums_on_the_host = offloads_optimizer(candidate) and _numbers(version) < _FIRST_ADAM_MINI_THAT_NEEDS_CUDA
    if sums_on_the_host and ranks > 1 and not setup.on_cpu:
        return (
            "optimizer=adam_mini sums over the ranks as it updates, which NCCL cannot do on the host. "
            "Use offload_optimizer=none"
        )
    return None


def _common_heads(setup: Setup) -> int | None:
    """The most ranks that leave each with whole heads of every query and key. None if any number will do."""
    facts = setup.facts
    if not facts.attention_heads:
        return None
    if facts.query_key_sizes is None:  # then the usual names are assumed, which LoRA's matrices do not have
        return None if setup.lora else math.gcd(facts.attention_heads, facts.key_value_heads or 0)
    # Adam-mini takes a head to be this large, whatever the model's own head size.
    head = facts.hidden_size**2 // facts.attention_heads
    return math.gcd(*(size // head for size in facts.query_key_sizes)) or None


def _why_not_muon(candidate: Candidate, setup: Setup) -> str | None:
    if candidate["zero_stage"] == 3 and get_key(setup.base, "zero_optimization.zero_quantized_gradients"):
        return (
            "optimizer=muon needs whole gradients, which zero_stage=3 does not have with zero_quantized_gradients. "
            "Use zero_stage 0 to 2, or remove that key from the base config"
        )
    if not setup.on_cpu and not setup.hardware.can_build_host_ops:
        return "optimizer=muon is compiled by torch, which needs a C++ compiler. Install one"
    return None


def _why_not_bitsandbytes(candidate: Candidate, setup: Setup) -> str | None:
    name, version = candidate["optimizer"], setup.hardware.versions.get("bitsandbytes")
    if name == "adamw_8bit" and candidate.get("offload_optimizer") == "nvme":
        return "optimizer=adamw_8bit has 8-bit state, and DeepSpeed's NVMe buffers hold fp32. Use offload_optimizer=cpu"
    if setup.on_cpu or offloads_optimizer(candidate):
        if version and _numbers(version) < _FIRST_BITSANDBYTES_FOR_THE_HOST:
            instead = "" if setup.on_cpu else ", or use offload_optimizer=none"
            return (
                f"optimizer={name} cannot run on the host with bitsandbytes {version}. "
                f"Get version 0.50 with {install_command(name)}{instead}"
            )
    elif (size := _most_updated_at_once(candidate, setup)) > _MOST_FOR_BITSANDBYTES:
        return (
            f"optimizer={name} would update {size:,} parameters at once, and the kernels of bitsandbytes count only to "
            f"{_MOST_FOR_BITSANDBYTES:,}. Use zero_stage=3 with a sub_group_size of at most 1e9, or more ranks"
        )
    return None


def _most_updated_at_once(candidate: Candidate, setup: Setup) -> int:
    stage, facts = candidate["zero_stage"], setup.facts
    largest = min(facts.parameter_sizes[-1], facts.trainable_parameters)
    if stage == 0:
        return largest
    shard = -(-facts.trainable_parameters // setup.gpus)
    # A sub-group is closed by the parameter that takes it past its size.
    return min(shard, int(candidate["sub_group_size"]) + largest // setup.gpus) if stage == 3 else shard


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)))
