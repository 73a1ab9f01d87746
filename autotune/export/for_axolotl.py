"""The export for Axolotl."""

from pathlib import Path

from autotune.export import recipes, trainer_settings
from autotune.export.bundle import CONFIG_FILE, Bundle, as_json, as_yaml, shell, torchrun_options
from autotune.export.winner import ALL_LINEAR, Winner
from autotune.spec.data import Config

RECIPE_FILE = "axolotl.yaml"


def bundle(winner: Winner, folder: Path) -> Bundle:
    """Gives the config, and the keys for the user's Axolotl config."""
    config, learning = trainer_settings.agreeing(winner)
    recipe = {"deepspeed": str(folder / CONFIG_FILE)} | _tuned_keys(winner) | _adapter_keys(winner) | learning
    steps = [
        f"Put the keys of {RECIPE_FILE} in your Axolotl config, in place of any that it has already.",
        "Remove batch_size and the attention flags, such as flash_attention, which these keys replace.",
    ]
    if recipes.asked_for_adapters(winner):
        steps.append("Axolotl has no default for lora_alpha: keep yours.")
    command = ["axolotl", "train", "train.yaml", "--launcher", "torchrun", "--", *torchrun_options(winner)]
    return Bundle(
        files={CONFIG_FILE: as_json(config), RECIPE_FILE: as_yaml(recipe, "Put these keys in your Axolotl config.")},
        steps=steps,
        command=shell(winner.best.environment, command),
        cautions=_cautions(winner) + trainer_settings.cautions(winner, learning),
    )


def _cautions(winner: Winner) -> list[str]:
    cautions = []
    if winner.client_optimizer == "adam_mini":
        cautions.append("Axolotl has no Adam-mini, and another optimizer may not fit. Tune again without adam_mini.")
    if winner.offloads_activations:
        cautions.append("Axolotl offloads checkpoints with code of its own, which was not measured.")
    return cautions + recipes.cautions(winner, "Axolotl")


def _tuned_keys(winner: Winner) -> Config:
    keys = {
        "micro_batch_size": winner.micro_batch,
        "gradient_accumulation_steps": winner.accumulation,
        "gradient_checkpointing": bool(winner.checkpoint_every),
        "gradient_checkpointing_kwargs": {"use_reentrant": winner.is_reentrant} if winner.checkpoint_every else None,
        "activation_offloading": "hidden_states" if winner.offloads_activations else False,
        "attn_implementation": winner.attention,
        "torch_compile": winner.compiles,
        "optimizer": recipes.optimizer(winner),
    }
    return {name: value for name, value in keys.items() if value is not None}


def _adapter_keys(winner: Winner) -> Config:
    lora = recipes.asked_for_adapters(winner)
    if not lora:
        return {}
    keys: Config = {"adapter": "lora", "lora_r": lora.rank}
    if lora.targets == [ALL_LINEAR]:
        keys["lora_target_linear"] = True
    elif lora.targets:
        keys |= {"lora_target_linear": False, "lora_target_modules": lora.targets}
    return keys
