"""How DeepSpeed, the Trainer and Accelerate themselves read a config. These run in a worker."""

import os
import types

from deepspeed.runtime import config as deepspeed_config
from deepspeed.runtime.precision_config import DeepSpeedBF16Config, DeepSpeedFP16Config
from deepspeed.runtime.zero import config as zero


class Watched(dict):
    """This dict notes each key that is asked for."""

    def __init__(self, content):
        super().__init__(content)
        self.asked = set()

    def __copy__(self):
        return self

    def __contains__(self, key):
        self.asked.add(key)
        return super().__contains__(key)

    def get(self, key, default=None):
        self.asked.add(key)
        return super().get(key, default)

    def keys(self):
        return self


def deepspeed_keys(lenient_sections):
    sections = {name: Watched({"type": "Adam"}) for name in lenient_sections if name}
    sections[""] = Watched(sections | {"train_batch_size": 1})
    deepspeed_config.DeepSpeedConfig(sections[""])
    models = {
        "zero_optimization": zero.DeepSpeedZeroConfig,
        "zero_optimization.offload_optimizer": zero.DeepSpeedZeroOffloadOptimizerConfig,
        "zero_optimization.offload_param": zero.DeepSpeedZeroOffloadParamConfig,
        "bf16": DeepSpeedBF16Config,
        "fp16": DeepSpeedFP16Config,
    }
    keys = {name: list(section.asked) for name, section in sections.items()}
    for name, model in models.items():
        keys[name] = [key for name, field in model.model_fields.items() for key in (name, field.alias or name)]
    removed = [f"zero_optimization.{key}" for key in deepspeed_config._REMOVED_ZERO_CONFIG_KEYS]
    return keys, [*deepspeed_config._REMOVED_TOP_LEVEL_CONFIG_KEYS, *removed]


def filled_by_the_trainer(config, hidden_size, steps):
    from transformers import TrainingArguments

    arguments = TrainingArguments(deepspeed=config, use_cpu=True, bf16=True)
    model = types.SimpleNamespace(config=types.SimpleNamespace(hidden_size=hidden_size))
    arguments.hf_deepspeed_config.trainer_config_finalize(arguments, model, steps)
    return arguments.hf_deepspeed_config.config


def launch_environment(path):
    """What `accelerate launch --config_file PATH` gives each rank."""
    from accelerate.commands import launch

    found = {}
    launch.deepspeed_launcher = lambda arguments: found.update(launch.prepare_deepspeed_cmd_env(arguments)[1])
    parser = launch.launch_command_parser()
    launch.launch_command(parser.parse_args(["--config_file", path, "--main_process_port", "0", "train.py"]))
    return found


def built_by_accelerate(path):
    from accelerate import DeepSpeedPlugin

    os.environ.update(launch_environment(path))
    plugin = DeepSpeedPlugin()
    plugin.set_mixed_precision(os.environ["ACCELERATE_MIXED_PRECISION"])
    return {key: value for key, value in plugin.deepspeed_config.items() if key != "steps_per_print"}


def model_setting(model, key):
    from autotune.training.models.architecture import model_class_and_config

    return str(list(getattr(model_class_and_config(model)[1], key)))
