"""What LLaMA-Factory and Axolotl have in common: each trains from one YAML file, on libraries that it pins."""

from collections.abc import Container

from autotune.export.knob_code import LOSS_KERNEL, KnobCode
from autotune.export.trainer_settings import optimizer_argument
from autotune.export.winner import Winner
from autotune.knobs.registry import describe
from autotune.spec.errors import BadInput
from autotune.spec.parallel import LAYOUT_KNOBS
from autotune.spec.workload import Lora

LIGER_LAYERS, TILED_MLP = "liger_layers", "tiled_mlp"
_QUERY_AND_VALUE = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "opt", "gptj")
# PEFT's defaults, which are neither framework's. A test holds them to the installed PEFT.
DEFAULT_LORA_TARGETS = {
    **{model_type: ["q_proj", "v_proj"] for model_type in _QUERY_AND_VALUE},
    **{model_type: ["query_key_value"] for model_type in ("bloom", "falcon", "gpt_neox")},
    "gpt2": ["c_attn"],
}


def asked_for_adapters(winner: Winner) -> Lora | None:
    """Gives the adapters that the job itself named. Those of a script are the user's to state."""
    lora, chosen = winner.setup.lora, winner.setup.facts.lora_targets
    if winner.setup.script or not lora:
        return None
    return lora.model_copy(update={"targets": chosen}) if lora.targets and chosen else lora  # for Mamba's all-linear


def optimizer(winner: Winner) -> str | None:
    """Gives the recipe's name for the optimizer that the framework must make, if it has one."""
    if winner.client_optimizer == "adamw_fused":
        return "adamw_torch_fused"
    return optimizer_argument(winner)


def knobs_with_code(winner: Winner) -> list[str]:
    """Names the knobs that need a setting of the framework's own, since a recipe has no place for code."""
    if winner.setup.recipe:  # which keeps those that it has
        return [knob.name for knob in KnobCode.beyond_the_script(winner.setup, winner.best.knobs).knobs]
    return [knob.name for knob in winner.code.knobs]


def knobs_for_liger(winner: Winner) -> list[str]:
    """Names the knobs for which a recipe switches on Liger. Its loss is the only fused one that both have."""
    if winner.setup.on_cpu:
        return []
    return [name for name in knobs_with_code(winner) if name in (LOSS_KERNEL, LIGER_LAYERS)]


def refuse_layouts(winner: Winner, title: str, possible: Container[str] = ()) -> None:
    """Raises `BadInput` for a parallel size that would train another global batch, or save a part of the model."""
    names = [name for name in knobs_with_code(winner) if name in LAYOUT_KNOBS and name not in possible]
    if names:
        sizes = describe({name: winner.best.knobs[name] for name in names})
        pins = " ".join(f"--set {name}=1" for name in names)
        raise BadInput(
            f"for: {sizes} needs code, for which {title} has no place. Export --for trainer, or tune again with {pins}."
        )


def cautions(winner: Winner, title: str, applied: Container[str]) -> list[str]:
    """Says what neither framework can express. `applied` are the knobs with code that this one has a setting for."""
    found = []
    if not winner.is_hugging_face:
        found.append(f"{title} trains only Hugging Face language models, and the tuned model is not one.")
    for name in knobs_with_code(winner):
        if name not in applied:
            found.append(
                f"The trials ran with {describe({name: winner.best.knobs[name]})}, for which {title} has no setting. "
                "Without it, this config may run out of memory. Tune again without it, or export --for trainer."
            )
    if LOSS_KERNEL in knobs_for_liger(winner) and winner.best.knobs[LOSS_KERNEL] != "liger":
        found.append(
            "Liger's fused loss stands in for the chunked loss. It keeps no logits either, but was not measured."
        )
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
        defaults = DEFAULT_LORA_TARGETS.get(setup.model.get("model_type", ""))
        targets = setup.facts.lora_targets or setup.lora.targets or defaults
        modules = ", ".join(targets) if targets else "PEFT's default modules"
        found.append(
            f"The trials had adapters of rank {setup.lora.rank} on {modules}. "
            "Your own targets are left as they are: if they differ, tune again with them."
        )
    return found
