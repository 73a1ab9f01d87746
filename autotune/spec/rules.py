"""Which values cannot run for a job, and why."""

from autotune.spec.data import Candidate, Value, get_key
from autotune.spec.knobs import OFFLOADS, divisors
from autotune.spec.optimizer_block import TORCH_OPTIMIZERS, offloads_optimizer, optimizer_is_a_knob, optimizer_of
from autotune.spec.optimizer_rules import why_not_algorithm
from autotune.spec.optimizers import ALGORITHMS
from autotune.spec.setup import Setup

_SHARED_ADAM_PARAMS = {"lr", "betas", "eps", "weight_decay", "adam_w_mode", "torch_adam", "fused", "foreach"}


def why_not_micro_batch(micro_batch: int, global_batch: int, gpus: int) -> str | None:
    if global_batch % (micro_batch * gpus) == 0:
        return None
    nearest = min(divisors(global_batch // gpus), key=lambda size: abs(size - micro_batch))
    return f"{gpus} x {micro_batch} does not divide the global batch of {global_batch}. The nearest is {nearest}"


def why_not_value(name: str, value: Value, setup: Setup) -> str | None:
    """Why no candidate of this job can have the value, or None."""
    facts, hardware = setup.facts, setup.hardware
    if name in setup.absent_knobs:
        return "this workload has no such setting that can be changed from outside. Leave this knob out"
    if name == "micro_batch":
        return why_not_micro_batch(int(value), setup.global_batch, setup.gpus)
    if name in OFFLOADS and value == "nvme":
        if not setup.nvme_path:
            return "NVMe offload needs a folder. Give --nvme-path"
        if not hardware.has_async_io:
            return "NVMe offload needs libaio and a C++ compiler. Install them, or use cpu"
    if name == "checkpointing" and value and not facts.can_checkpoint:
        return "this model does not support checkpointing. Use false"
    if name == "offload_activations" and value and not facts.can_offload_activations:
        return "transformers cannot offload this model's checkpoints. Use false"
    if name == "offload_activations" and value and setup.on_cpu:
        return "it needs a GPU to offload from. Use false"
    if name == "compile" and value and not hardware.can_build_host_ops:
        return "torch.compile needs a C++ compiler. Install one, or use false"
    if name == "attention":
        return _why_not_attention(value, setup)
    if name == "optimizer":
        return _why_not_optimizer(value, setup)
    return None


def _why_not_attention(attention: Value, setup: Setup) -> str | None:
    instead = f"Use {setup.facts.attentions[0]}"
    if attention not in setup.facts.attentions:
        return f"this model does not support it. {instead}"
    if attention == "flash_attention_2" and not setup.hardware.has_flash_attention:
        return f"it needs the flash-attn package and a GPU that supports it. {instead}"
    if attention == "flash_attention_2" and setup.precision == "fp32":
        return f"it needs bf16 or fp16. {instead}"
    return None


def _why_not_optimizer(optimizer: Value, setup: Setup) -> str | None:
    base = setup.base
    if not optimizer_is_a_knob(base):
        return f"the base config trains with {base['optimizer']['type']}, which cannot be swapped. Leave this knob out"
    if optimizer in ALGORITHMS:
        return None
    special = sorted(set(get_key(base, "optimizer.params", {})) - _SHARED_ADAM_PARAMS)
    changes_class = (optimizer in TORCH_OPTIMIZERS) != bool(get_key(base, "optimizer.params.torch_adam"))
    if special and changes_class and optimizer_of(base) not in ALGORITHMS:
        return f"it does not take the base config's optimizer.params.{special[0]}. Leave this knob out"
    hardware = setup.hardware
    unbuildable = {
        "adamw_fused": not hardware.can_build_device_ops or "FusedAdamBuilder" in hardware.broken_ops,
        "adamw_cpu": not hardware.can_build_host_ops or "CPUAdamBuilder" in hardware.broken_ops,
    }
    if unbuildable.get(str(optimizer)):
        return "DeepSpeed cannot build it here (see `autotune doctor`). Use adamw_torch_fused"
    return None


def why_not_together(candidate: Candidate, setup: Setup) -> str | None:
    """Why this combination cannot run and what would, or None."""
    optimizer, offloaded = candidate.get("optimizer"), offloads_optimizer(candidate)
    if optimizer == "adamw_cpu" and not offloaded:
        return "optimizer=adamw_cpu needs offload_optimizer=cpu or nvme, under zero_stage 1 to 3"
    if optimizer == "adamw_fused" and offloaded:
        return "optimizer=adamw_fused cannot update offloaded state. Use adamw_cpu"
    if candidate.get("offload_optimizer") == "nvme" and candidate["zero_stage"] != 3:
        return "offload_optimizer=nvme needs zero_stage=3. Lower stages treat it as cpu"
    return why_not_algorithm(candidate, setup)
