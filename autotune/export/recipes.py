"""What LLaMA-Factory and Axolotl have in common: each trains from one YAML file, on libraries that it pins."""

from autotune.export.bundle import not_applied
from autotune.export.trainer_settings import optimizer_argument
from autotune.export.winner import Winner
from autotune.spec.workload import Lora

_QUERY_AND_VALUE = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "opt", "gptj")
# PEFT's defaults, which are neither framework's. A test holds them to the installed PEFT.
DEFAULT_LORA_TARGETS = {
    **{model_type: ["q_proj", "v_proj"] for model_type in _QUERY_AND_VALUE},
    **{model_type: ["query_key_value"] for model_type in ("bloom", "falcon", "gpt_neox")},
    "gpt2": ["c_attn"],
}


def asked_for_adapters(winner: Winner) -> Lora | None:
    """Gives the adapters that the job itself named. Those of a script are the user's to state."""
    return None if winner.setup.script else winner.setup.lora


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
    found += _what_stays_the_users(winner)
    if not winner.setup.recipe:
        found.append(
            f"{title} has libraries and model patches of its own, which change memory and speed. "
            "To measure those, tune its own command: autotune run -- COMMAND"
        )
    return found


def _what_stays_the_users(winner: Winner) -> list[str]:
    """No key changes their data or their adapters, so they must hear for which the answer holds."""
    setup = winner.setup
    found = [
        f"The fit is proved up to {setup.seq_len} tokens. Your own limit is left as it is: if it is higher, tune again."
    ]
    if not setup.lora:
        found.append("The trials had no adapters. If you train some, tune again with them.")
    elif setup.script or not setup.lora.targets:
        targets = setup.lora.targets or DEFAULT_LORA_TARGETS.get(setup.model.get("model_type", ""))
        modules = ", ".join(targets) if targets else "PEFT's default modules"
        found.append(
            f"The trials had adapters of rank {setup.lora.rank} on {modules}. "
            "Your own targets are left as they are: if they differ, tune again with them."
        )
    return found
