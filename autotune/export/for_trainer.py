"""The export for the Hugging Face Trainer."""

import json
import shlex
from pathlib import Path

from autotune.export import trainer_settings
from autotune.export import tuned_module as module
from autotune.export.bundle import CONFIG_FILE, Bundle, as_json, code, shell, torchrun_options
from autotune.export.winner import Winner
from autotune.knobs.families.checkpointing import CHECKPOINTING
from autotune.knobs.registry import show_value
from autotune.spec.data import Config

ARGUMENTS_FILE = "training_args.json"
_UNNAMED_OPTIMIZERS = ("adamw_fused", "adam_mini")  # the Trainer has no name for these, so tuned.py hands them over


def bundle(winner: Winner, folder: Path) -> Bundle:
    """Gives the config, the Trainer's arguments, and a `tuned.py` for what no argument sets."""
    config, learning = trainer_settings.agreeing(winner)
    arguments = {"deepspeed": str(folder / CONFIG_FILE)} | _tuned_arguments(winner) | learning
    return Bundle(
        files={
            CONFIG_FILE: as_json(config),
            ARGUMENTS_FILE: as_json(arguments),
            module.MODULE_FILE: module.module_text(winner, "trainer", arguments_file=ARGUMENTS_FILE),
        },
        steps=[
            "In your script, in this order:",
            *code(
                "import tuned",
                "arguments = TrainingArguments(output_dir=..., **tuned.ARGUMENTS)",
                module.loading_line(winner),
                "trainer = Trainer(model, arguments, ..., **tuned.trainer_options(model, arguments))",
                *(["tuned.prepare_trainer(trainer)"] if winner.code.shares_batches else []),
            ),
            "A script that reads its TrainingArguments from the command line takes these last:",
            *code(_flags(arguments)),
        ],
        command=shell(winner.environment, ["torchrun", *torchrun_options(winner), "train.py"], folder),
        cautions=_not_arguments(winner)
        + trainer_settings.cautions(winner, arguments)
        + module.cautions(winner, "trainer"),
    )


def _tuned_arguments(winner: Winner) -> Config:
    arguments: Config = {
        "per_device_train_batch_size": winner.micro_batch,
        "gradient_accumulation_steps": winner.accumulation,
    }
    knobs = winner.best.knobs if winner.is_hugging_face else {}  # tuned.py checkpoints any other model
    arguments |= CHECKPOINTING.trainer_arguments(knobs, winner.best.ds_config, winner.setup)
    arguments["torch_compile"] = winner.compiles
    optimizer = trainer_settings.optimizer_argument(winner)
    if optimizer:
        arguments["optim"] = optimizer
    if winner.setup.on_cpu:
        arguments["use_cpu"] = True
    return arguments


def _flags(arguments: Config) -> str:
    words = []
    for name, value in arguments.items():
        text = value if isinstance(value, str) else json.dumps(value)
        words += [f"--{name}", text]
    return shlex.join(words)


def _not_arguments(winner: Winner) -> list[str]:
    """Gives a caution that names what a script would miss if it took only the flags."""
    settings = []
    if winner.attention:
        settings.append(f"attention ({winner.attention})")
    if winner.setup.lora:
        settings.append("LoRA")
    if winner.task.quantize:
        settings.append("quantization")
    if winner.checkpoint_every and not winner.is_hugging_face:
        settings.append("checkpointing of this model")
    if winner.client_optimizer in _UNNAMED_OPTIMIZERS:
        settings.append(f"the optimizer ({winner.client_optimizer})")
    cautions = []
    for knob in winner.code.knobs:
        setting = f"{knob.name} ({show_value(winner.best.knobs[knob.name])})"
        if knob.trainer_arguments(winner.best.knobs, winner.best.ds_config, winner.setup) is None:
            settings.append(setting)
        else:  # the Trainer would apply it last, and undo what has wrapped the same modules
            cautions.append(f"The arguments leave {setting} to {module.MODULE_FILE}. Keep the Trainer's own off.")
    if settings:
        cautions.insert(
            0, f"No Trainer argument sets {', '.join(settings)}. Use {module.MODULE_FILE}, or do the same yourself."
        )
    return cautions
