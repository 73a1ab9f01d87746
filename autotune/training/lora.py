"""LoRA adapters, by PEFT."""

from typing import Any

from autotune.spec.errors import BadInput, suggest
from autotune.spec.workload import Lora


def with_adapters(model: Any, lora: Lora | None) -> Any:
    if not lora:
        return model
    import peft

    _check_targets(model, lora.targets)
    config = peft.LoraConfig(
        r=lora.rank,
        target_modules="all-linear" if lora.targets == ["all-linear"] else lora.targets or None,
        task_type="SEQ_2_SEQ_LM" if getattr(model.config, "is_encoder_decoder", False) else "CAUSAL_LM",
    )
    try:
        # DeepSpeed would cast the adapters back to the model's precision anyway.
        return peft.get_peft_model(model, config, autocast_adapter_dtype=False)
    except ValueError as error:
        cause = " ".join(str(error).split())[:200]
        raise BadInput(f"lora_targets: PEFT refuses ({cause}). Name the linear layers, or give all-linear.") from None


def adapters_of(model: Any) -> Lora | None:
    config = getattr(model, "peft_config", {}).get("default")
    if config is None or not hasattr(config, "r"):
        return None
    targets = {name.rpartition(".")[2] for name, module in model.named_modules() if hasattr(module, "lora_A")}
    return Lora(rank=config.r, targets=sorted(targets))


def _check_targets(model: Any, targets: list[str]) -> None:
    """PEFT passes over a misspelt name for as long as another one matches."""
    names = [name for name, module in model.named_modules() if hasattr(module, "weight")]
    for target in targets:
        if target != "all-linear" and not any(f".{name}".endswith(f".{target}") for name in names):
            known = sorted({name.rpartition(".")[2] for name in names})
            raise BadInput(f"lora_targets: this model has no module '{target}'. {suggest(target, known)}")
