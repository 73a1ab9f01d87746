"""Puts a trial's config in where the Trainer, Accelerate and zero.Init bind it, which is before the engine starts."""

import copy
import inspect
import os
import sys
from pathlib import Path
from typing import Any

from autotune.spec.data import Config, flatten, get_key, set_key
from autotune.spec.trial import Trial
from autotune.spec.workload import Framework
from autotune.training.script.patching import wrap

_ENOUGH_STEPS = 1_000_000
_FOLLOW_THE_STEPS = ("scheduler.params.total_num_steps", "scheduler.params.warmup_num_steps")


class Frameworks:
    """In a survey the script keeps its own config, and the trial's is for a script that has none."""

    def __init__(self, trial: Trial, scratch: Path) -> None:
        self.framework: Framework = "deepspeed"
        self.trainer: Any = None
        self.auto_keys: list[str] = []
        self.calls_zero_init = self.trainer_makes_optimizer = False
        self._trial, self._scratch = trial, str(scratch)
        self._is_survey = trial.purpose == "survey"
        wrap("transformers.training_args", "TrainingArguments.__post_init__", self._training_arguments)
        wrap("transformers.trainer", "Trainer.__init__", self._new_trainer)
        wrap("transformers.trainer", "Trainer.train", self._train)
        wrap("transformers.integrations.deepspeed", "HfDeepSpeedConfig.__init__", self._sharded_loading)
        wrap("accelerate.utils.dataclasses", "DeepSpeedPlugin.__post_init__", self._plugin)
        wrap("accelerate.accelerator", "Accelerator.__init__", self._accelerator)
        wrap("accelerate.state", "PartialState.__init__", self._state)
        wrap("deepspeed.runtime.zero.partition_parameters", "Init.__init__", self._zero_init)

    def config(self) -> Config:
        return copy.deepcopy(self._trial.ds_config) if self._is_survey else self._trial.engine_config()

    def evaluate(self) -> None:
        """One batch of the Trainer's evaluation, with generation if that is on."""
        trainer, options = self.trainer, self.trainer.args
        name = next(iter(trainer.eval_dataset)) if isinstance(trainer.eval_dataset, dict) else None
        batch = next(iter(trainer.get_eval_dataloader(name)))
        if getattr(options, "predict_with_generate", False):
            limits = {"max_length": options.generation_max_length, "num_beams": options.generation_num_beams}
            trainer._gen_kwargs = {key: value for key, value in limits.items() if value}
        trainer.model.eval()
        trainer.prediction_step(trainer.model, batch, options.prediction_loss_only or not trainer.compute_metrics)
        trainer.model.train()

    def _training_arguments(self, finish: Any, options: Any, args: Any, kwargs: Any) -> None:
        self._keep_to_itself(options)
        options.use_cpu |= self._trial.device == "cpu"
        if not self._is_survey:
            options.deepspeed = self.config()
            for key in _FOLLOW_THE_STEPS:
                if get_key(options.deepspeed, key):
                    set_key(options.deepspeed, key, "auto")
            self._set_knobs(options)
        elif not options.deepspeed and not _accelerate_uses_deepspeed():
            options.deepspeed = self.config()
        finish(*args, **kwargs)

    def _keep_to_itself(self, options: Any) -> None:
        options.output_dir, options.report_to, options.resume_from_checkpoint = self._scratch, [], None
        options.save_strategy = options.eval_strategy = "no"
        options.push_to_hub = options.load_best_model_at_end = options.eval_on_start = False
        options.enable_jit_checkpoint = options.auto_find_batch_size = False

    def _set_knobs(self, options: Any) -> None:
        trial = self._trial
        options.max_steps = _ENOUGH_STEPS
        options.per_device_train_batch_size = trial.knobs["micro_batch"]
        options.gradient_accumulation_steps = trial.accumulation_run
        if not trial.ds_config.get("optimizer") and str(trial.knobs.get("optimizer")).startswith("adamw_torch"):
            options.optim = trial.knobs["optimizer"]

    def _new_trainer(self, init: Any, trainer: Any, args: Any, kwargs: Any) -> None:
        self.framework = "trainer"
        given = inspect.signature(init).bind(*args, **kwargs)
        if options := given.arguments.get("args"):
            self._keep_to_itself(options)  # the script may have changed them since
        # Early stopping refuses to run without evaluation.
        given.arguments["callbacks"] = [
            callback
            for callback in given.arguments.get("callbacks") or []
            if not any(
                kind.__module__.startswith("transformers.integrations") or kind.__name__ == "EarlyStoppingCallback"
                for kind in (callback if isinstance(callback, type) else type(callback)).__mro__
            )
        ]
        init(*given.args, **given.kwargs)

    def _train(self, train: Any, trainer: Any, args: Any, kwargs: Any) -> Any:
        from transformers import Trainer

        self.trainer = trainer
        is_stock = type(trainer).create_optimizer is Trainer.create_optimizer
        self.trainer_makes_optimizer = is_stock and not trainer.optimizer_cls_and_kwargs
        self._keep_to_itself(trainer.args)
        return train(None, *args[1:], **{name: kwargs[name] for name in kwargs.keys() - {"resume_from_checkpoint"}})

    def _sharded_loading(self, init: Any, holder: Any, args: Any, kwargs: Any) -> None:
        if self._is_survey or _is_the_trainers(holder):
            init(*args, **kwargs)
            self._note_auto_keys(holder.config)
        else:
            init(self.config())

    def _plugin(self, finish: Any, plugin: Any, args: Any, kwargs: Any) -> None:
        if not self._is_survey:
            os.environ.pop("ACCELERATE_CONFIG_DS_FIELDS", None)  # Accelerate refuses them beside a whole config
            if not _is_the_trainers(plugin.hf_ds_config):
                plugin.hf_ds_config = self.config()
        finish(*args, **kwargs)
        self._note_auto_keys(plugin.deepspeed_config)

    def _accelerator(self, init: Any, accelerator: Any, args: Any, kwargs: Any) -> None:
        from accelerate import DeepSpeedPlugin, PartialState

        given = inspect.signature(init).bind(*args, **kwargs)
        options = given.arguments
        if self.framework != "trainer":
            self.framework = "accelerate"
            options |= {"log_with": None, "project_dir": self._scratch, "project_config": None, "cpu": False}
            has_plugin = options.get("deepspeed_plugin") or options.get("deepspeed_plugins")
            if not has_plugin and not _accelerate_uses_deepspeed():
                options["deepspeed_plugin"] = DeepSpeedPlugin(hf_ds_config=self.config())
            if self._trial.device == "cpu":
                PartialState()
        init(*given.args, **given.kwargs)

    def _state(self, init: Any, state: Any, args: Any, kwargs: Any) -> None:
        """On a machine without GPUs, Accelerate sees several ranks only when told that they are CPUs."""
        if self._trial.device == "cpu":
            args, kwargs = (), kwargs | {"cpu": True}
        init(*args, **kwargs)

    def _zero_init(self, init: Any, context: Any, args: Any, kwargs: Any) -> None:
        caller = sys._getframe(1).f_globals["__name__"].partition(".")[0]
        given = inspect.signature(init).bind(*args, **kwargs)
        if caller not in ("deepspeed", "transformers") and given.arguments.get("enabled", True):
            self.calls_zero_init = True
            if not self._is_survey:
                given.arguments |= {"config_dict_or_path": self.config(), "config": None}
        init(*given.args, **given.kwargs)

    def _note_auto_keys(self, config: Config) -> None:
        self.auto_keys += [key for key, value in flatten(config).items() if value == "auto"]


def _is_the_trainers(holder: object) -> bool:
    """That one has the trial's config already."""
    return type(holder).__name__ == "HfTrainerDeepSpeedConfig"


def _accelerate_uses_deepspeed() -> bool:
    return os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"
