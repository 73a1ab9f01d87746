"""Makes `tuned.py` from its template, and the lines of a user's script that call it."""

import jinja2

from autotune.export.bundle import CONFIG_FILE
from autotune.export.knob_code import KnobCode
from autotune.export.portable_text import portable_text
from autotune.export.winner import ALL_LINEAR, Winner
from autotune.knobs.families.checkpointing import CHECKPOINTING
from autotune.knobs.task_steps import dequantizing_config
from autotune.spec.data import Config
from autotune.spec.optimizers import CLIENT_CLASSES
from autotune.spec.own_code import code_references

MODULE_FILE = "tuned.py"
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_IMPORTS = ("import json", "from pathlib import Path", "import torch")  # that the template's own code needs
# By how the name of a model's class ends:
_CAUSAL = ("ForCausalLM", "LMHeadModel")
_LANGUAGE_MODELS = (*_CAUSAL, "ForConditionalGeneration")
_PEFT_TASKS = {
    "ForSequenceClassification": "SEQ_CLS",
    "ForTokenClassification": "TOKEN_CLS",
    "ForQuestionAnswering": "QUESTION_ANS",
}

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("autotune", "export"),
    autoescape=False,  # it is Python and no HTML, so `repr` does the escaping
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters["repr"] = repr


def module_text(winner: Winner, framework: str, **framework_values: object) -> str:
    """Gives the text of `tuned.py`. `framework_values` are what the template needs for this framework alone."""
    optimizer_settings = {"weight_decay": 0.0} | winner.client_settings
    optimizer_settings.pop("lr", None)  # it is a parameter of `make_optimizer`
    class_name = _tuned_class(winner)
    return _TEMPLATES.get_template("tuned.py.jinja").render(
        winner=winner,
        framework=framework,
        code=winner.code,
        portable=portable_text(winner.code.portable_modules(framework), _IMPORTS),
        config_file=CONFIG_FILE,
        dtype=_DTYPES[winner.setup.precision],
        capabilities=winner.setup.capabilities,
        checkpointing_call=CHECKPOINTING.call(winner.best.knobs, winner.setup),
        dequantizing_config=dequantizing_config(winner.setup),
        lora_options=_lora_options(winner),
        is_language_model=not class_name or class_name.endswith(_LANGUAGE_MODELS),
        peft_task=next((task for ending, task in _PEFT_TASKS.items() if class_name.endswith(ending)), None),
        client_classes=CLIENT_CLASSES,
        optimizer_settings=optimizer_settings,
        **framework_values,
    )


def module_text_for_script(winner: Winner, framework: str, code: KnobCode) -> str:
    """Gives the text of a `tuned.py` that has only what the user's own script lacks."""
    portable = portable_text(code.portable_modules(framework))
    template = _TEMPLATES.get_template("command/tuned.py.jinja")
    return template.render(winner=winner, framework=framework, code=code, portable=portable)


def loader_line(winner: Winner) -> str:
    """Gives the line with which a loop of the user's own, or Lightning's, gets its batches."""
    if not winner.code.shares_batches:
        return "loader = DataLoader(..., batch_size=tuned.MICRO_BATCH)"
    return "loader = tuned.wrap_loader(DataLoader(data, tuned.MICRO_BATCH, sampler=DistributedSampler(data)))"


def loading_line(winner: Winner, target: str = "model") -> str:
    """Gives the line with which a user's script gets the tuned model."""
    if not winner.is_hugging_face:
        return f"{target} = tuned.prepare_model(YOUR_MODEL)"
    if not winner.setup.model:  # a script's, with another head than a language model's, or quantized
        return f"{target} = tuned.load_model(YOUR_CLASS, YOUR_MODEL, **YOUR_OPTIONS)"
    return f"{target} = tuned.load_model({_loading_class(winner)}, YOUR_MODEL)"


def optimizer_call(winner: Winner, model: str = "model") -> str:
    """Gives the call with which a user's script makes the tuned optimizer."""
    if "lr" in winner.client_settings:
        return f"tuned.make_optimizer({model})"
    return f"tuned.make_optimizer({model}, lr=YOUR_RATE, weight_decay=YOUR_DECAY)"


def cautions(winner: Winner, framework: str) -> list[str]:
    """Says what the user must know to train with `tuned.py` as the trials did."""
    found = _unknown_adapters(winner) + winner.code.cautions(framework)
    if winner.setup.generate and winner.code.dims.expert > 1:
        found.append("Generate with synced_gpus=True, because every rank's experts serve the others.")
    if winner.task.freeze:
        found.append(
            f"{MODULE_FILE} freezes nothing. Call requires_grad_(False) on those parts before the optimizer is made."
        )
    if winner.task.objective == "dpo" and framework == "trainer":
        found.append("For DPO, take TRL's DPOConfig and DPOTrainer in the place of TrainingArguments and Trainer.")
    return found


def _tuned_class(winner: Winner) -> str:
    """Names the class that was tuned. A run of release 0.1.0 has no name for it, and it was a language model."""
    return winner.setup.modelled.model_class if winner.setup.task else ""


def _loading_class(winner: Winner) -> str:
    """Names the class of transformers' whose `from_pretrained` gives the model that was tuned."""
    model, class_name = winner.setup.model, _tuned_class(winner)
    own = code_references(model.get("auto_map")) if winner.task.code else {}
    auto_classes = [auto_class for auto_class, reference in own.items() if reference.name == class_name]
    if auto_classes:
        return auto_classes[0]
    if class_name:
        return "AutoModelForCausalLM" if class_name.endswith(_CAUSAL) else class_name
    is_seq2seq = model.get("is_encoder_decoder") or "num_decoder_layers" in model
    return "AutoModelForSeq2SeqLM" if is_seq2seq else "AutoModelForCausalLM"


def _unknown_adapters(winner: Winner) -> list[str]:
    """Says so if `tuned.py` would make adapters whose options we were never told."""
    if not winner.setup.lora or winner.setup.lora.options:
        return []
    return [
        f"LORA in {MODULE_FILE} has only the rank and the targets. Add your lora_alpha, lora_dropout and other "
        "options, or give prepare_model a model that has its adapters already."
    ]


def _lora_options(winner: Winner) -> Config:
    """Gives the arguments of PEFT's config. A script's own options include its targets, as it wrote them."""
    lora = winner.setup.lora
    if not lora:
        return {}
    names = winner.setup.facts.lora_targets or lora.targets
    targets = ALL_LINEAR if names == [ALL_LINEAR] else names
    options: Config = {"r": lora.rank, "target_modules": targets or None}
    if heads := winner.setup.facts.lora_heads:
        options |= {"task_type": None, "modules_to_save": heads}
    return options | lora.options
