"""What LLaMA-Factory and Axolotl have in common: each trains from one YAML file, on libraries that it pins."""

from autotune.export.bundle import not_applied
from autotune.export.trainer_settings import optimizer_argument
from autotune.export.winner import Winner

_QUERY_AND_VALUE = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "opt", "gptj")
# PEFT's defaults, which both frameworks need spelt out. A test holds them to the installed PEFT.
DEFAULT_LORA_TARGETS = {
    **{model_type: ["q_proj", "v_proj"] for model_type in _QUERY_AND_VALUE},
    **{model_type: ["query_key_value"] for model_type in ("bloom", "falcon", "gpt_neox")},
    "gpt2": ["c_attn"],
}


def lora_targets(winner: Winner) -> list[str]:
    """Names the modules that have adapters. The list is empty where they are not known."""
    lora = winner.setup.lora
    if lora and lora.targets:
        return lora.targets
    return DEFAULT_LORA_TARGETS.get(winner.setup.model.get("model_type", ""), [])


def optimizer(winner: Winner) -> str | None:
    """Gives the recipe's name for the optimizer that the framework must make, if it has one."""
    if winner.client_optimizer == "adamw_fused":
        return "adamw_torch_fused"
    return optimizer_argument(winner)


def cautions(winner: Winner, title: str) -> list[str]:
    """Says what neither framework can express. `title` is the name of the one at hand."""
    found = []
    if not winner.is_hugging_face:
        found.append(f"{title} trains only Hugging Face language models, and the tuned model is not one.")
    for knob in winner.knobs_with_code:  # a recipe has no place for code
        found.append(not_applied(winner, knob))
    if winner.checkpoint_every > 1:
        found.append(
            f"{title} cannot checkpoint one layer in {winner.checkpoint_every}, so it checkpoints all: "
            "less memory, slower steps. To tune for that, give --set checkpointing=true."
        )
    if winner.client_optimizer == "adamw_fused":
        found.append(f"{title} cannot pass DeepSpeed's FusedAdam, so torch's fused AdamW stands in for it.")
    if winner.optimizer == "muon":
        found.append(f"Muon comes from the DeepSpeed config. Leave {title}'s own Muon off: it is another one.")
    if winner.setup.lora and not lora_targets(winner):
        found.append(
            f"The trials adapted PEFT's default modules, and {title} needs them by name. Copy this model's from "
            "peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING."
        )
    version = winner.best.versions.get("deepspeed")
    in_trials = f", and the trials ran on {version}" if version else ""
    found.append(
        f"{title} pins DeepSpeed below 0.19{in_trials}. "
        "Its own model patches change memory and speed too, so watch the first steps."
    )
    return found
