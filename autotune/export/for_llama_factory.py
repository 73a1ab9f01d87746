"""The export for LLaMA-Factory."""

from pathlib import Path

from autotune.export import recipes, trainer_settings
from autotune.export.bundle import CONFIG_FILE, Bundle, as_json, as_yaml, shell
from autotune.export.command.arguments import LLAMA_FACTORY_ATTENTIONS
from autotune.export.winner import ALL_LINEAR, Winner
from autotune.spec.data import Config
from autotune.spec.parallel import TENSOR_PARALLEL

RECIPE_FILE = "llama_factory.yaml"
_TITLE = "LLaMA-Factory"
_BITS = {"4bit": 4, "8bit": 8}
_KEYS_BY_PART = {
    "vision": "freeze_vision_tower",
    "projector": "freeze_multi_modal_projector",
    "language": "freeze_language_model",
}


def bundle(winner: Winner, folder: Path) -> Bundle:
    """Gives the config, and the keys for the user's training YAML."""
    recipes.refuse_layouts(winner, _TITLE, possible=_layouts(winner))
    config, learning = trainer_settings.agreeing(winner)
    recipe = {"deepspeed": str(folder / CONFIG_FILE)} | _task_keys(winner) | _tuned_keys(winner)
    recipe |= _adapter_keys(winner) | learning
    launcher = {
        "FORCE_TORCHRUN": "1",
        "NPROC_PER_NODE": str(winner.setup.ranks_per_node),
        "NNODES": str(winner.nodes),
        "OPTIM_TORCH": "0",  # or its launcher replaces the allocator's settings
    }
    return Bundle(
        files={CONFIG_FILE: as_json(config), RECIPE_FILE: as_yaml(recipe, "Put these keys in your training YAML.")},
        steps=[f"Put the keys of {RECIPE_FILE} in your training YAML, in place of any that it has already."],
        command=shell(winner.environment | launcher, ["llamafactory-cli", "train", "train.yaml"]),
        cautions=_cautions(winner) + trainer_settings.cautions(winner, learning),
    )


def _cautions(winner: Winner) -> list[str]:
    cautions = []
    if winner.client_optimizer == "adam_mini":
        cautions.append("Install adam-mini 1.0.3: later ones fail under ZeRO. It is right on one node only.")
    if winner.offloads_activations:
        cautions.append("use_unsloth_gc stands in for offloaded checkpoints. It is not the code that was measured.")
    if recipes.knobs_for_liger(winner):
        cautions.append(
            "enable_liger_kernel needs liger-kernel, and switches on both its loss and its layers. "
            "If the log says that the model does not support it, neither is on, and memory may run out."
        )
    if "vision_config" in winner.setup.model and not winner.setup.script and "vision" not in winner.task.freeze:
        cautions.append("The vision tower was not frozen, and LLaMA-Factory freezes it unless you say otherwise.")
    if _layouts(winner):
        cautions.append("Leave streaming off: with tensor parallelism it would train a smaller global batch.")
    return cautions + recipes.cautions(winner, _TITLE, recipes.knobs_for_liger(winner) + _layouts(winner))


def _layouts(winner: Winner) -> list[str]:
    """The Trainer follows AutoTP in a config by itself. Only adapters, and loading under stage 3, need our code."""
    needs_code = winner.setup.lora or winner.zero_stage == 3
    return [TENSOR_PARALLEL] if TENSOR_PARALLEL in recipes.knobs_with_code(winner) and not needs_code else []


def _task_keys(winner: Winner) -> Config:
    task = winner.task
    keys: Config = {key: True for part, key in _KEYS_BY_PART.items() if part in task.freeze}
    if task.objective == "dpo":
        keys["stage"] = "dpo"
    if task.quantize:
        keys["quantization_bit"] = _BITS[task.quantize]
    if task.code:
        keys["trust_remote_code"] = True
    return keys


def _tuned_keys(winner: Winner) -> Config:
    keys = {
        "per_device_train_batch_size": winner.micro_batch,
        "gradient_accumulation_steps": winner.accumulation,
        "disable_gradient_checkpointing": not winner.checkpoint_every,
        "use_reentrant_gc": winner.is_reentrant,
        "use_unsloth_gc": winner.offloads_activations,
        "flash_attn": LLAMA_FACTORY_ATTENTIONS.get(winner.attention or ""),
        "torch_compile": winner.compiles,
        "optim": recipes.optimizer(winner),
    }
    if winner.client_optimizer == "adam_mini":
        keys["use_adam_mini"] = True
    if recipes.knobs_for_liger(winner):
        keys["enable_liger_kernel"] = True
    if _layouts(winner):
        keys["average_tokens_across_devices"] = True  # without it, the Trainer multiplies the loss by the size
    return {name: value for name, value in keys.items() if value is not None}


def _adapter_keys(winner: Winner) -> Config:
    lora = recipes.asked_for_adapters(winner)
    if not lora:
        return {}
    keys: Config = {"finetuning_type": "lora", "lora_rank": lora.rank}
    targets = lora.targets
    if targets == [ALL_LINEAR]:
        keys["lora_target"] = "all"
    elif targets:
        keys["lora_target"] = ",".join(targets)
    return keys
