"""For LLaMA-Factory."""

from pathlib import Path

from autotune.report.export import recipes, trainer_settings
from autotune.report.export.bundle import CONFIG_FILE, Bundle, as_json, as_yaml, shell
from autotune.report.export.winner import Winner
from autotune.spec.data import Config

RECIPE_FILE = "llama_factory.yaml"
_ATTENTIONS = {"eager": "disabled", "sdpa": "sdpa", "flash_attention_2": "fa2"}


def bundle(winner: Winner, folder: Path) -> Bundle:
    config, learning = trainer_settings.agreeing(winner)
    recipe = {"deepspeed": str(folder / CONFIG_FILE)} | _tuned_keys(winner) | _adapter_keys(winner) | learning
    launcher = {
        "FORCE_TORCHRUN": "1",
        "NPROC_PER_NODE": str(winner.setup.ranks_per_node),
        "NNODES": str(winner.nodes),
        "OPTIM_TORCH": "0",  # or its launcher replaces the allocator's settings
    }
    cautions = recipes.cautions(winner, "LLaMA-Factory") + trainer_settings.cautions(winner, learning)
    if winner.offloads_activations:
        cautions.insert(0, "use_unsloth_gc stands in for offloaded checkpoints. It is not the code that was measured.")
    if winner.client_optimizer == "adam_mini":
        cautions.insert(0, "Install adam-mini 1.0.3: later ones fail under ZeRO. It is right on one node only.")
    return Bundle(
        files={CONFIG_FILE: as_json(config), RECIPE_FILE: as_yaml(recipe, "Put these keys in your training YAML.")},
        steps=[f"Put the keys of {RECIPE_FILE} in your training YAML, in place of any that it has already."],
        command=shell(winner.best.environment | launcher, ["llamafactory-cli", "train", "train.yaml"]),
        cautions=cautions,
    )


def _tuned_keys(winner: Winner) -> Config:
    keys = {
        "cutoff_len": winner.setup.seq_len,
        "per_device_train_batch_size": winner.micro_batch,
        "gradient_accumulation_steps": winner.accumulation,
        "disable_gradient_checkpointing": not winner.checkpoint_every,
        "use_reentrant_gc": False,
        "use_unsloth_gc": winner.offloads_activations,
        "flash_attn": _ATTENTIONS.get(winner.attention or ""),
        "torch_compile": winner.compiles,
        "optim": recipes.optimizer(winner),
        "use_adam_mini": winner.client_optimizer == "adam_mini" or None,
    }
    return {name: value for name, value in keys.items() if value is not None}


def _adapter_keys(winner: Winner) -> Config:
    if not winner.setup.lora:
        return {"finetuning_type": "full"}  # its default is lora
    keys: Config = {"finetuning_type": "lora", "lora_rank": winner.setup.lora.rank}
    if targets := recipes.lora_targets(winner):
        keys["lora_target"] = "all" if targets == ["all-linear"] else ",".join(targets)
    return keys
