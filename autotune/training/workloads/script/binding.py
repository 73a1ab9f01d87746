"""Which DeepSpeed config a script's frameworks are given: its own in a survey, and the candidate's in a trial."""

import copy
import os
from pathlib import Path
from typing import Any

from autotune.spec.atomic import write_json
from autotune.spec.data import Config, get_key, set_key
from autotune.spec.trial import Trial
from autotune.training.live import OPTIMIZER

_MORE_STEPS_THAN_ANY_TRIAL = 1_000_000
# The Trainer refuses a config in which these disagree with its number of steps.
_KEYS_THAT_FOLLOW_THE_STEPS = ("scheduler.params.total_num_steps", "scheduler.params.warmup_num_steps")


class Binding:
    """Leaves the script its own config. Only one that has none gets `config`."""

    def __init__(self, config: Config) -> None:
        self.has_no_config = False
        self._config = config

    def config(self) -> Config:
        """Gives a copy of our config, which a framework is free to change."""
        return copy.deepcopy(self._config)

    def configure_trainer(self, options: Any) -> None:
        """Changes the Trainer's arguments, before it reads them."""
        if not options.deepspeed and not accelerate_uses_deepspeed():
            options.deepspeed = self.config()
            self.has_no_config = True

    def config_for_loading(self, hf_config: Any) -> Config | None:
        """Gives the config by which transformers loads models, or None to leave it the script's."""
        return None

    def configure_plugin(self, plugin: Any) -> None:
        """Changes Accelerate's plugin, before it reads its config."""

    def axolotls_keys(self, scratch: Path) -> Config:
        """Gives the keys that are laid over Axolotl's file."""
        return {}

    def configure_zero_init(self, arguments: Config) -> None:
        """Changes the arguments of the script's own call of zero.Init."""


class TrialBinding(Binding):
    """Gives every framework the trial's config and batch sizes, whatever the script has told it."""

    def __init__(self, trial: Trial) -> None:
        super().__init__(trial.engine_config())
        self._trial = trial

    def configure_trainer(self, options: Any) -> None:
        trial = self._trial
        options.deepspeed = self._config_for_the_trainer()
        options.max_steps = _MORE_STEPS_THAN_ANY_TRIAL
        options.per_device_train_batch_size = trial.micro_batch
        options.gradient_accumulation_steps = trial.accumulation_run
        optimizer = str(trial.knobs.get(OPTIMIZER))
        if not trial.ds_config.get("optimizer") and optimizer.startswith("adamw_torch"):
            options.optim = optimizer

    def config_for_loading(self, hf_config: Any) -> Config:
        """A script may make one of the Trainer's kind from its own file, before there are any arguments."""
        return self._config_for_the_trainer() if _is_the_trainers(hf_config) else self.config()

    def configure_plugin(self, plugin: Any) -> None:
        os.environ.pop("ACCELERATE_CONFIG_DS_FIELDS", None)  # Accelerate refuses them beside a whole config
        if not _is_the_trainers(plugin.hf_ds_config):
            plugin.hf_ds_config = self.config()

    def axolotls_keys(self, scratch: Path) -> Config:
        path = scratch / f"ds_config_{os.getpid()}.json"
        write_json(path, self._config_for_the_trainer())
        return {"deepspeed": str(path)}

    def configure_zero_init(self, arguments: Config) -> None:
        arguments.update(config_dict_or_path=self.config(), config=None)

    def _config_for_the_trainer(self) -> Config:
        config = self.config()
        for key in _KEYS_THAT_FOLLOW_THE_STEPS:
            if get_key(config, key):
                set_key(config, key, "auto")
        return config


def accelerate_uses_deepspeed() -> bool:
    """Tells whether `accelerate launch` has asked for DeepSpeed."""
    return os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"


def _is_the_trainers(hf_config: object) -> bool:
    """Tells whether this is the Trainer's kind of config, which has been given the trial's already."""
    return type(hf_config).__name__ == "HfTrainerDeepSpeedConfig"
