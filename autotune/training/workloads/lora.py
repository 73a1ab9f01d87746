"""LoRA adapters, by PEFT."""

import json
from typing import Any

import torch

from autotune.spec.data import Config
from autotune.spec.errors import BadInput, suggest
from autotune.spec.task import Modelled
from autotune.spec.workload import Lora
from autotune.training.layers import count_parameters
from autotune.training.models.kinds import Kind, kind_of

_ALL_LINEAR = "all-linear"
_MAX_CAUSE_LENGTH = 200  # PEFT's message may print a whole module
# Of a script's options, our own loop takes these. Others may need weights, as some ways to initialize do.
_DECIDE_THE_MEMORY = ("lora_dropout", "use_dora", "bias", "modules_to_save", "rank_pattern", "layers_to_transform")
_TASK_TYPES = {
    Kind.CAUSAL: "CAUSAL_LM",
    Kind.SEQ2SEQ: "SEQ_2_SEQ_LM",
    Kind.CLASSIFIER: "SEQ_CLS",
    Kind.TOKEN_CLASSIFIER: "TOKEN_CLS",
    Kind.QUESTION_ANSWERING: "QUESTION_ANS",
    Kind.BARE: "FEATURE_EXTRACTION",
}
_USUAL_TARGETS = ["q_proj", "v_proj"]  # PEFT's own choice for most of the models that it knows
# Mamba's kernels read the weight of this layer themselves, so PEFT refuses to adapt it in these types of model.
_REFUSED_IN_MAMBA = "out_proj"
_MAMBA_TYPES = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")
_NOT_OPTIONS = ("r", "base_model_name_or_path", "revision", "peft_version", "auto_mapping", "inference_mode")


def with_adapters(model: Any, lora: Lora | None) -> Any:
    """Wraps a Hugging Face model in trainable adapters, or gives it back if `lora` is None."""
    if not lora:
        return model
    import peft

    _check_targets(model, lora.targets)
    options = {name: value for name, value in lora.options.items() if name in _DECIDE_THE_MEMORY}
    kind = kind_of(model)
    # PEFT's classes for a task hand `input_ids` to the model, so a model of images or audio can have none.
    task_type = _TASK_TYPES.get(kind) if kind and model.main_input_name == "input_ids" else None
    if heads := heads_we_train(model):
        options.setdefault("modules_to_save", heads)
    targets = targets_we_choose(model, lora) or lora.targets
    config = peft.LoraConfig(r=lora.rank, target_modules=_target_modules(targets), task_type=task_type, **options)
    try:
        # DeepSpeed would cast the adapters back to the model's precision anyway.
        return peft.get_peft_model(model, config, autocast_adapter_dtype=False)
    except ValueError as error:
        cause = " ".join(str(error).split())[:_MAX_CAUSE_LENGTH]
        raise BadInput(f"lora_targets: PEFT refuses ({cause}). Name the linear layers, or give all-linear.") from None


def targets_we_choose(model: Any, lora: Lora) -> list[str]:
    """Gives the modules to adapt where PEFT has no default or would refuse its own choice, and else nothing."""
    chosen = [] if lora.targets else _default_targets(model)
    if (lora.targets or chosen) == [_ALL_LINEAR] and model.config.model_type in _MAMBA_TYPES:
        return sorted(_linear_names(model.base_model) - {_REFUSED_IN_MAMBA})
    return chosen


def describe_targets(model: Any, lora: Lora) -> Modelled:
    """Names the targets that we chose, and says why."""
    chosen = targets_we_choose(model, lora)
    if not chosen:
        return Modelled()
    reasons = [] if lora.targets else ["has no default for this model"]
    if chosen not in (_USUAL_TARGETS, [_ALL_LINEAR]):
        reasons.append(f"refuses Mamba's {_REFUSED_IN_MAMBA}")
    return Modelled(assumed=[f"adapters on {', '.join(chosen)}, since PEFT {' and '.join(reasons)}"])


def heads_we_train(model: Any) -> list[str]:
    """Names the untrained modules round the body of a model of images or audio, for which PEFT has no task."""
    if model.main_input_name == "input_ids" and kind_of(model) in _TASK_TYPES:
        return []
    if kind_of(model) not in (Kind.CLASSIFIER, Kind.CTC):
        return []
    return [name for name, child in model.named_children() if child is not model.base_model and count_parameters(child)]


def adapters_of(model: torch.nn.Module) -> Lora | None:
    """Describes the LoRA adapters that a model has, if any."""
    config = getattr(model, "peft_config", {}).get("default")
    if config is None or not hasattr(config, "r"):
        return None
    targets = {name.rpartition(".")[2] for name, module in model.named_modules() if hasattr(module, "lora_A")}
    return Lora(rank=config.r, targets=sorted(targets), options=_options_of(config))


def _options_of(config: Any) -> Config:
    """Gives the arguments that would make the same config again, as JSON holds them."""
    defaults = type(config)().to_dict()
    options = {
        name: value
        for name, value in config.to_dict().items()
        if name not in _NOT_OPTIONS and (name in ("lora_alpha", "lora_dropout") or value != defaults.get(name))
    }
    return dict(
        json.loads(json.dumps(options, default=lambda value: sorted(value) if isinstance(value, set) else None))
    )


def _default_targets(model: Any) -> list[str]:
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as defaults

    if model.config.model_type in defaults:
        return []
    return _USUAL_TARGETS if _linear_names(model).issuperset(_USUAL_TARGETS) else [_ALL_LINEAR]


def _linear_names(model: torch.nn.Module) -> set[str]:
    return {name.rpartition(".")[2] for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}


def _target_modules(targets: list[str]) -> str | list[str] | None:
    if targets == [_ALL_LINEAR]:
        return _ALL_LINEAR  # PEFT takes this word only outside a list
    return targets or None  # with None, it chooses by the model's type


def _check_targets(model: torch.nn.Module, targets: list[str]) -> None:
    """Refuses a misspelt name, which PEFT passes over for as long as another one matches."""
    names = [name for name, module in model.named_modules() if hasattr(module, "weight")]
    for target in targets:
        if target != _ALL_LINEAR and not any(f".{name}".endswith(f".{target}") for name in names):
            known = sorted({name.rpartition(".")[2] for name in names})
            raise BadInput(f"lora_targets: this model has no module '{target}'. {suggest(target, known)}")
