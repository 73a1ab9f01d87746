"""Puts a trial's config in where the Trainer, Accelerate and zero.Init bind the script's own."""

import os
from typing import Any

from autotune.spec.atomic import write_json
from autotune.spec.data import Config, get_key, set_key
from autotune.spec.trial import Trial
from autotune.training.live import OPTIMIZER
from autotune.training.workloads.script.frameworks import Args, Frameworks, Original

_MORE_STEPS_THAN_ANY_TRIAL = 1_000_000
# The Trainer refuses a config in which these disagree with its number of steps.
_KEYS_THAT_FOLLOW_THE_STEPS = ("scheduler.params.total_num_steps", "scheduler.params.warmup_num_steps")


class TrialFrameworks(Frameworks):
    """Gives every framework the trial's config and batch sizes, whatever the script has told it."""

    def __init__(self, trial: Trial) -> None:
        super().__init__(trial.device, trial.engine_config())
        self._trial = trial

    def _configure_trainer(self, options: Any) -> None:
        trial = self._trial
        options.deepspeed = self._config_for_the_trainer()
        options.max_steps = _MORE_STEPS_THAN_ANY_TRIAL
        options.per_device_train_batch_size = trial.micro_batch
        options.gradient_accumulation_steps = trial.accumulation_run
        optimizer = str(trial.knobs.get(OPTIMIZER))
        if not trial.ds_config.get("optimizer") and optimizer.startswith("adamw_torch"):
            options.optim = optimizer

    def _config_for_the_trainer(self) -> Config:
        config = self.config()
        for key in _KEYS_THAT_FOLLOW_THE_STEPS:
            if get_key(config, key):
                set_key(config, key, "auto")
        return config

    def _sharded_loading(self, init: Original, hf_config: Any, args: Args, kwargs: Config) -> None:
        """A script may make one of the Trainer's kind from its own file, before there are any arguments."""
        init(self._config_for_the_trainer() if _is_the_trainers(hf_config) else self.config())

    def _plugin(self, finish: Original, plugin: Any, args: Args, kwargs: Config) -> None:
        os.environ.pop("ACCELERATE_CONFIG_DS_FIELDS", None)  # Accelerate refuses them beside a whole config
        if not _is_the_trainers(plugin.hf_ds_config):
            plugin.hf_ds_config = self.config()
        finish(*args, **kwargs)

    def _axolotls_keys(self) -> Config:
        path = self.scratch / f"ds_config_{os.environ['RANK']}.json"
        write_json(path, self._config_for_the_trainer())
        return super()._axolotls_keys() | {"deepspeed": str(path)}

    def _configure_zero_init(self, arguments: Config) -> None:
        arguments.update(config_dict_or_path=self.config(), config=None)


def _is_the_trainers(hf_config: object) -> bool:
    """Tells whether this is the Trainer's kind of config, which has been given the trial's already."""
    return type(hf_config).__name__ == "HfTrainerDeepSpeedConfig"
