"""For the Hugging Face Trainer."""

import json
import shlex
from pathlib import Path

from autotune.report.export import trainer_settings
from autotune.report.export import tuned_module as module
from autotune.report.export.bundle import CONFIG_FILE, Bundle, as_json, code, shell, torchrun_options
from autotune.report.export.winner import Winner
from autotune.spec.data import Config

ARGUMENTS_FILE = "training_args.json"
_ADAM_SETTINGS = (
    "betas = (arguments.adam_beta1, arguments.adam_beta2)",
    'options = {"lr": arguments.learning_rate, "betas": betas, "eps": arguments.adam_epsilon}',
)
_UNNAMED_OPTIMIZERS = {
    "adamw_fused": (
        "from deepspeed.ops.adam import FusedAdam\n",
        *_ADAM_SETTINGS,
        'return {"optimizer_cls_and_kwargs": (FusedAdam, options)}',
    ),
    "adam_mini": (
        *_ADAM_SETTINGS,
        'options["weight_decay"] = arguments.weight_decay',
        "# Under DeepSpeed the Trainer discards an optimizer that is already made, so it gets a factory.",
        'return {"optimizer_cls_and_kwargs": (lambda: make_optimizer, options)}',
    ),
}


def bundle(winner: Winner, folder: Path) -> Bundle:
    config, learning = trainer_settings.agreeing(winner)
    arguments = {"deepspeed": str(folder / CONFIG_FILE)} | _tuned_arguments(winner) | learning
    unnamed = _UNNAMED_OPTIMIZERS.get(winner.client_optimizer or "")
    parts = (
        f'ARGUMENTS = json.loads(CONFIG_PATH.with_name("{ARGUMENTS_FILE}").read_text())\n'
        'ARGUMENTS["deepspeed"] = str(CONFIG_PATH)',
        module.load_model(winner, False),
        module.prepare_model(winner, checkpoints=False),
        module.make_optimizer(winner) * (winner.client_optimizer == "adam_mini"),
        module.function(
            "trainer_options(model, arguments)",
            "What the Trainer needs besides its arguments: an optimizer that it has no name for.",
            *(unnamed or ["return {}"]),
        ),
    )
    return Bundle(
        files={
            CONFIG_FILE: as_json(config),
            ARGUMENTS_FILE: as_json(arguments),
            module.MODULE_FILE: module.module_text(winner, *parts),
        },
        steps=[
            "In your script, in this order:",
            *code(
                "import tuned",
                "arguments = TrainingArguments(output_dir=..., **tuned.ARGUMENTS)",
                module.loading_line(winner),
                "trainer = Trainer(model, arguments, ..., **tuned.trainer_options(model, arguments))",
            ),
            "A script that reads its TrainingArguments from the command line takes these last:",
            *code(_flags(arguments)),
        ],
        command=shell(winner.best.environment, ["torchrun", *torchrun_options(winner), "train.py"], folder),
        cautions=_not_arguments(winner) + trainer_settings.cautions(winner, arguments),
    )


def _tuned_arguments(winner: Winner) -> Config:
    checkpoints = bool(winner.checkpoint_every) and winner.is_hugging_face
    arguments: Config = {
        "per_device_train_batch_size": winner.micro_batch,
        "gradient_accumulation_steps": winner.accumulation,
        "activation_checkpointing": checkpoints,
    }
    if checkpoints:
        mode = {"every_n_layers": winner.checkpoint_every, "offload": winner.offloads_activations}
        arguments["activation_checkpointing_kwargs"] = {"use_reentrant": False} | mode
    arguments["torch_compile"] = winner.compiles
    if optimizer := trainer_settings.optimizer_argument(winner):
        arguments["optim"] = optimizer
    return arguments | ({"use_cpu": True} if winner.setup.on_cpu else {})


def _flags(arguments: Config) -> str:
    texts = {name: value if isinstance(value, str) else json.dumps(value) for name, value in arguments.items()}
    return shlex.join(word for name, text in texts.items() for word in (f"--{name}", text))


def _not_arguments(winner: Winner) -> list[str]:
    settings = {
        f"attention ({winner.attention})": winner.attention,
        "LoRA": winner.setup.lora,
        "checkpointing of this model": winner.checkpoint_every and not winner.is_hugging_face,
        f"the optimizer ({winner.client_optimizer})": winner.client_optimizer in _UNNAMED_OPTIMIZERS,
    }
    named = ", ".join(name for name, is_needed in settings.items() if is_needed)
    return [f"No Trainer argument sets {named}. Use {module.MODULE_FILE}, or do the same yourself."] * bool(named)
