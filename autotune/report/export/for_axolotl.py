"""For Axolotl."""

from pathlib import Path

from autotune.report.export import recipes, trainer_settings
from autotune.report.export.bundle import CONFIG_FILE, Bundle, as_json, as_yaml, shell, torchrun_options
from autotune.report.export.winner import Winner
from autotune.spec.data import Config

RECIPE_FILE = "axolotl.yaml"


def bundle(winner: Winner, folder: Path) -> Bundle:
    config, learning = trainer_settings.agreeing(winner)
    recipe = {"deepspeed": str(folder / CONFIG_FILE)} | _tuned_keys(winner) | _adapter_keys(winner) | learning
    cautions = recipes.cautions(winner, "Axolotl") + trainer_settings.cautions(winner, learning)
    if winner.offloads_activations:
        cautions.insert(0, "Axolotl offloads checkpoints with code of its own, which was not measured.")
    if winner.client_optimizer == "adam_mini":
        cautions.insert(0, "Axolotl has no Adam-mini, and another optimizer may not fit. Tune again without adam_mini.")
    command = ["axolotl", "train", "train.yaml", "--launcher", "torchrun", "--", *torchrun_options(winner)]
    return Bundle(
        files={CONFIG_FILE: as_json(config), RECIPE_FILE: as_yaml(recipe, "Put these keys in your Axolotl config.")},
        steps=[
            f"Put the keys of {RECIPE_FILE} in your Axolotl config, in place of any that it has already.",
            "Remove batch_size and the attention flags, such as flash_attention, which these keys replace.",
            *["Axolotl has no default for lora_alpha: keep yours."] * bool(winner.setup.lora),
        ],
        command=shell(winner.best.environment, command),
        cautions=cautions,
    )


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
    keys = {"adapter": "lora", "lora_r": winner.setup.lora.rank, "lora_target_linear": targets == ["all-linear"]}
    return keys | ({"lora_target_modules": targets} if targets not in ([], ["all-linear"]) else {})
