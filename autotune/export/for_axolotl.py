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
    if winner.setup.lora:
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
        "sequence_len": winner.setup.seq_len,
        "micro_batch_size": winner.micro_batch,
        "gradient_accumulation_steps": winner.accumulation,
        "gradient_checkpointing": bool(winner.checkpoint_every),
        "gradient_checkpointing_kwargs": {"use_reentrant": False} if winner.checkpoint_every else None,
        "activation_offloading": "hidden_states" if winner.offloads_activations else False,
        "attn_implementation": winner.attention,
        "torch_compile": winner.compiles,
        "optimizer": recipes.optimizer(winner),
    }
    return {name: value for name, value in keys.items() if value is not None}


def _adapter_keys(winner: Winner) -> Config:
    if not winner.setup.lora:
        return {"adapter": None}
    targets = recipes.lora_targets(winner)
    is_all_linear = targets == [ALL_LINEAR]
    keys: Config = {"adapter": "lora", "lora_r": winner.setup.lora.rank, "lora_target_linear": is_all_linear}
    if targets and not is_all_linear:
        keys["lora_target_modules"] = targets
    return keys
