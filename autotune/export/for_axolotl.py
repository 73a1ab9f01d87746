"""The export for Axolotl."""

from pathlib import Path

from autotune.export import recipes, trainer_settings
from autotune.export.bundle import CONFIG_FILE, Bundle, as_json, as_yaml, shell, torchrun_options
from autotune.export.knob_code import LOSS_KERNEL
from autotune.export.winner import ALL_LINEAR, Winner
from autotune.spec.data import Config

RECIPE_FILE = "axolotl.yaml"
_TITLE = "Axolotl"
_LIGER_PLUGIN = "axolotl.integrations.liger.LigerPlugin"
_KEYS_BY_KNOB = {
    LOSS_KERNEL: ("liger_fused_linear_cross_entropy",),
    recipes.LIGER_LAYERS: ("liger_rms_norm", "liger_layer_norm", "liger_glu_activation", "liger_rope"),
    recipes.TILED_MLP: ("tiled_mlp", "tiled_mlp_use_original_mlp"),
}


def bundle(winner: Winner, folder: Path) -> Bundle:
    """Gives the config, and the keys for the user's Axolotl config."""
    recipes.refuse_layouts(winner, _TITLE)
    config, learning = trainer_settings.agreeing(winner)
    recipe = {"deepspeed": str(folder / CONFIG_FILE)} | _task_keys(winner) | _tuned_keys(winner)
    recipe |= _adapter_keys(winner) | learning
    steps = [
        f"Put the keys of {RECIPE_FILE} in your Axolotl config, in place of any that it has already.",
        "Remove batch_size and the attention flags, such as flash_attention, which these keys replace.",
    ]
    if recipes.knobs_for_liger(winner):
        steps.append("Install liger-kernel, and keep any plugins of your own beside Liger's.")
    if recipes.asked_for_adapters(winner):
        steps.append("Axolotl has no default for lora_alpha: keep yours.")
    command = ["axolotl", "train", "train.yaml", "--launcher", "torchrun", "--", *torchrun_options(winner)]
    return Bundle(
        files={CONFIG_FILE: as_json(config), RECIPE_FILE: as_yaml(recipe, "Put these keys in your Axolotl config.")},
        steps=steps,
        command=shell(winner.environment, command),
        cautions=_cautions(winner) + trainer_settings.cautions(winner, learning),
    )


def _cautions(winner: Winner) -> list[str]:
    cautions = []
    if winner.client_optimizer == "adam_mini":
        cautions.append("Axolotl has no Adam-mini, and another optimizer may not fit. Tune again without adam_mini.")
    if winner.offloads_activations:
        cautions.append("Axolotl offloads checkpoints with code of its own, which was not measured.")
    if recipes.TILED_MLP in _applied(winner):
        cautions.append("Axolotl tiles the MLPs with code of its own, which was not measured.")
    return cautions + recipes.cautions(winner, _TITLE, _applied(winner))


def _applied(winner: Winner) -> list[str]:
    """Names the knobs with code that Axolotl has keys for."""
    tiled = [name for name in recipes.knobs_with_code(winner) if name == recipes.TILED_MLP]
    return recipes.knobs_for_liger(winner) + tiled


def _task_keys(winner: Winner) -> Config:
    task = winner.task
    keys: Config = {}
    if task.objective == "dpo":
        keys["rl"] = "dpo"
    if task.quantize:
        keys[f"load_in_{task.quantize}"] = True
    if task.code:
        keys["trust_remote_code"] = True
    return keys


def _tuned_keys(winner: Winner) -> Config:
    keys: Config = {
        "micro_batch_size": winner.micro_batch,
        "gradient_accumulation_steps": winner.accumulation,
        "gradient_checkpointing": bool(winner.checkpoint_every),
        "gradient_checkpointing_kwargs": {"use_reentrant": winner.is_reentrant} if winner.checkpoint_every else None,
        "activation_offloading": "hidden_states" if winner.offloads_activations else False,
        "attn_implementation": winner.attention,
        "torch_compile": winner.compiles,
        "optimizer": recipes.optimizer(winner),
        "plugins": [_LIGER_PLUGIN] if recipes.knobs_for_liger(winner) else None,
    }
    for name in _applied(winner):
        keys |= dict.fromkeys(_KEYS_BY_KNOB[name], True)
    return {name: value for name, value in keys.items() if value is not None}


def _adapter_keys(winner: Winner) -> Config:
    lora = recipes.asked_for_adapters(winner)
    if not lora:
        return {}
    keys: Config = {"adapter": "qlora" if winner.task.quantize == "4bit" else "lora", "lora_r": lora.rank}
    if lora.targets == [ALL_LINEAR]:
        keys["lora_target_linear"] = True
    elif lora.targets:
        keys |= {"lora_target_linear": False, "lora_target_modules": lora.targets}
    return keys
