"""A script's frameworks in a dry run, where one candidate's config can still be changed for another's."""

from typing import Any

from autotune.spec.data import Config
from autotune.training.workloads.script.binding import Binding
from autotune.training.workloads.script.frameworks import Args, Frameworks, Original


class DryFrameworks(Frameworks):
    """Remembers every object that has bound a config. To the frameworks themselves, the ranks are CPU processes."""

    def __init__(self, binding: Binding) -> None:
        super().__init__("cpu", binding)
        self._all_options: list[Any] = []
        self._plugins: list[Any] = []
        self._accelerators: list[Any] = []

    def rebind(self, binding: Binding) -> None:
        """Gives them all another config. It must load models as the first did, for they may have been built."""
        self.binding = binding
        for options in list(self._all_options):
            binding.configure_trainer(options)
            options.hf_deepspeed_config.__init__(options.deepspeed)
            options.hf_deepspeed_config.trainer_config_process(options)
        for plugin in list(self._plugins):
            is_selected = getattr(plugin, "_selected", False)
            plugin.__post_init__()
            plugin._selected = is_selected
        for accelerator in self._accelerators:
            accelerator.gradient_accumulation_steps = binding.config()["gradient_accumulation_steps"]

    def evaluate(self) -> None:
        """Runs one batch of evaluation. It generates nothing, because that needs the model's answers."""
        if self.generates_in_evaluation:
            self.trainer.args.predict_with_generate = False
        super().evaluate()

    def _training_arguments(self, finish: Original, options: Any, args: Args, kwargs: Config) -> None:
        options.tf32 = None  # transformers would refuse it without a GPU, and it changes no memory
        super()._training_arguments(finish, options, args, kwargs)
        _remember(self._all_options, options)

    def _plugin(self, finish: Original, plugin: Any, args: Args, kwargs: Config) -> None:
        super()._plugin(finish, plugin, args, kwargs)
        _remember(self._plugins, plugin)

    def _accelerator(self, init: Original, accelerator: Any, args: Args, kwargs: Config) -> None:
        super()._accelerator(init, accelerator, args, kwargs)
        _remember(self._accelerators, accelerator)


def _remember(known: list[Any], new: object) -> None:
    if not any(each is new for each in known):
        known.append(new)
