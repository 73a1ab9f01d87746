"""Follows the script through the Trainer, Accelerate and zero.Init, which bind a config before the engine starts."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

from autotune.spec.data import Config, flatten
from autotune.spec.facts import DeviceKind
from autotune.spec.workload import Framework
from autotune.training.compat.patching import package_that_called, wrap
from autotune.training.workloads.script.binding import Binding, accelerate_uses_deepspeed
from autotune.training.workloads.script.side_effects import make_scratch_folder

Original = Callable[..., Any]  # the library's method, bound to its instance
Args = tuple[Any, ...]


class Frameworks:
    """Finds out which framework the script uses, and keeps that from saving, resuming and reporting."""

    def __init__(self, device: DeviceKind, binding: Binding) -> None:
        self.binding = binding
        self.framework: Framework = "deepspeed"
        self.trainer: Any = None
        self.dataset: Any = None  # of the first data loader that Accelerate prepares
        self.trainer_makes_optimizer = False
        self.calls_zero_init = False
        self.auto_keys: list[str] = []
        self.scratch = make_scratch_folder()
        self._is_on_cpu = device == "cpu"
        wrap("transformers.training_args", "TrainingArguments.__post_init__", self._training_arguments)
        wrap("transformers.trainer", "Trainer.__init__", self._new_trainer)
        wrap("transformers.trainer", "Trainer.train", self._train)
        wrap("transformers.integrations.deepspeed", "HfDeepSpeedConfig.__init__", self._sharded_loading)
        wrap("accelerate.utils.dataclasses", "DeepSpeedPlugin.__post_init__", self._plugin)
        wrap("accelerate.accelerator", "Accelerator.__init__", self._accelerator)
        wrap("accelerate.accelerator", "Accelerator.prepare_data_loader", self._data_loader)
        wrap("accelerate.state", "PartialState.__init__", self._state)
        wrap("deepspeed.runtime.zero.partition_parameters", "Init.__init__", self._zero_init)
        wrap("axolotl.cli.config", "load_cfg", self._axolotls_config)

    @property
    def generates_in_evaluation(self) -> bool:
        """Whether the Trainer's evaluation generates text."""
        return bool(self.trainer and getattr(self.trainer.args, "predict_with_generate", False))

    def evaluate(self) -> None:
        """Runs one batch of the Trainer's evaluation, with generation if that is on."""
        trainer = self.trainer
        options = trainer.args
        dataset_name = next(iter(trainer.eval_dataset)) if isinstance(trainer.eval_dataset, dict) else None
        batch = next(iter(trainer.get_eval_dataloader(dataset_name)))
        if self.generates_in_evaluation:
            limits = {"max_length": options.generation_max_length, "num_beams": options.generation_num_beams}
            trainer._gen_kwargs = {key: value for key, value in limits.items() if value}
        needs_only_the_loss = options.prediction_loss_only or not trainer.compute_metrics
        trainer.model.eval()
        trainer.prediction_step(trainer.model, batch, needs_only_the_loss)
        trainer.model.train()

    # The Trainer

    def _training_arguments(self, finish: Original, options: Any, args: Args, kwargs: Config) -> None:
        self._switch_off_side_effects(options)
        if self._is_on_cpu:
            options.use_cpu = True
        self.binding.configure_trainer(options)
        finish(*args, **kwargs)

    def _switch_off_side_effects(self, options: Any) -> None:
        options.output_dir = str(self.scratch)
        options.report_to = []
        options.resume_from_checkpoint = None
        options.save_strategy = "no"
        options.push_to_hub = False
        options.load_best_model_at_end = False
        options.eval_on_start = False
        options.enable_jit_checkpoint = False
        options.auto_find_batch_size = False

    def _new_trainer(self, init: Original, trainer: Any, args: Args, kwargs: Config) -> None:
        self.framework = "trainer"
        given = inspect.signature(init).bind(*args, **kwargs)
        options = given.arguments.get("args")
        if options:
            self._switch_off_side_effects(options)  # the script may have changed them since
        callbacks = given.arguments.get("callbacks") or []
        given.arguments["callbacks"] = [callback for callback in callbacks if not _must_be_left_out(callback)]
        init(*given.args, **given.kwargs)

    def _train(self, train: Original, trainer: Any, args: Args, kwargs: Config) -> Any:
        from transformers import Trainer

        self.trainer = trainer
        is_stock = type(trainer).create_optimizer is Trainer.create_optimizer
        self.trainer_makes_optimizer = is_stock and not trainer.optimizer_cls_and_kwargs
        self._switch_off_side_effects(trainer.args)
        trainer.args.eval_strategy = "no"  # only now, because scripts load their evaluation set only if it is on
        # The first argument is the checkpoint to resume from.
        others = {name: value for name, value in kwargs.items() if name != "resume_from_checkpoint"}
        return train(None, *args[1:], **others)

    def _sharded_loading(self, init: Original, hf_config: Any, args: Args, kwargs: Config) -> None:
        config = self.binding.config_for_loading(hf_config)
        if config:
            init(config)
        else:
            init(*args, **kwargs)
        self._note_auto_keys(hf_config.config)

    # Accelerate

    def _plugin(self, finish: Original, plugin: Any, args: Args, kwargs: Config) -> None:
        self.binding.configure_plugin(plugin)
        finish(*args, **kwargs)
        self._note_auto_keys(plugin.deepspeed_config)

    def _accelerator(self, init: Original, accelerator: Any, args: Args, kwargs: Config) -> None:
        given = inspect.signature(init).bind(*args, **kwargs)
        if self.framework != "trainer":  # which makes an accelerator of its own
            self.framework = "accelerate"
            self._configure_accelerator(given.arguments)
        init(*given.args, **given.kwargs)

    def _configure_accelerator(self, arguments: Config) -> None:
        from accelerate import DeepSpeedPlugin, PartialState

        arguments.update(log_with=None, project_dir=str(self.scratch), project_config=None, cpu=False)
        has_plugin = arguments.get("deepspeed_plugin") or arguments.get("deepspeed_plugins")
        if not has_plugin and not accelerate_uses_deepspeed():
            arguments["deepspeed_plugin"] = DeepSpeedPlugin(hf_ds_config=self.binding.config())
            self.binding.has_no_config = True
        if self._is_on_cpu:
            PartialState()

    def _data_loader(self, prepare: Original, accelerator: Any, args: Args, kwargs: Config) -> Any:
        loader = prepare(*args, **kwargs)
        if self.dataset is None:
            self.dataset = getattr(loader, "dataset", None)
        return loader

    def _state(self, init: Original, state: Any, args: Args, kwargs: Config) -> None:
        """On a machine without GPUs, Accelerate sees several ranks only when told that they are CPUs."""
        if self._is_on_cpu:
            init(**kwargs | {"cpu": True})
        else:
            init(*args, **kwargs)

    # Axolotl, which saves a tokenizer and chooses how to load the model before it has any arguments for the Trainer

    def _axolotls_config(self, load: Original, _: object, args: Args, kwargs: Config) -> Any:
        return load(*args, **kwargs | {"output_dir": str(self.scratch)} | self.binding.axolotls_keys(self.scratch))

    # DeepSpeed

    def _zero_init(self, init: Original, context: Any, args: Args, kwargs: Config) -> None:
        calling_package = package_that_called(sys._getframe(1), passing_over="autotune")  # which may wrap it twice
        given = inspect.signature(init).bind(*args, **kwargs)
        if calling_package not in ("deepspeed", "transformers") and given.arguments.get("enabled", True):
            self.calls_zero_init = True
            self.binding.configure_zero_init(given.arguments)
        init(*given.args, **given.kwargs)

    def _note_auto_keys(self, config: Config) -> None:
        self.auto_keys += [key for key, value in flatten(config).items() if value == "auto"]


def _must_be_left_out(callback: object) -> bool:
    """Tells whether a callback reports to a tracker, or stops early, which refuses to run without evaluation."""
    callback_class = callback if isinstance(callback, type) else type(callback)
    return any(
        base.__module__.startswith("transformers.integrations") or base.__name__ == "EarlyStoppingCallback"
        for base in callback_class.__mro__
    )
