"""What watches a script on the dry device, beyond what watches it in a real survey or trial."""

from typing import Any

import torch
from deepspeed import DeepSpeedEngine

from autotune.dryrun.device import DryDevice
from autotune.dryrun.script.data import RealData
from autotune.dryrun.steps import Steps
from autotune.spec.data import Config, get_key, set_key
from autotune.spec.deepspeed_keys import ZERO
from autotune.spec.facts import Hardware
from autotune.spec.not_modelled import as_modelled
from autotune.training.hooks import Hooks, attach_hooks
from autotune.training.workloads.script.frameworks import Frameworks
from autotune.training.workloads.script.surveyor import Surveyor

_BATCHES_OF_AN_EVALUATION = 4  # more would show nothing new, and a script may evaluate before it trains


class ShortEvaluations(Hooks):
    """Ends a data loader whose batches only go through passes without gradients."""

    def __init__(self) -> None:
        self._passes = 0  # without gradients, since the last one with them

    def before_forward(self, args: tuple[Any, ...], kwargs: Config) -> None:
        self._passes = 0 if torch.is_grad_enabled() else self._passes + 1

    def after_backward(self) -> None:
        self._passes = 0  # those were a reference model's

    def end_if_enough(self) -> None:
        """Is called in the place of a loader's `next`."""
        if self._passes >= _BATCHES_OF_AN_EVALUATION:
            self._passes = 0
            raise StopIteration


class DrySurveyor(Surveyor):
    """Surveys a script on the dry device. With no other rank to wait for, it can end in the middle of an update."""

    def use(self, device: DryDevice, data: RealData, hardware: Hardware, evaluations: ShortEvaluations) -> None:
        """Takes the device, which exists only once the script needs one."""
        self._device = device
        self._data = data
        self._hardware = hardware
        self._evaluations = evaluations

    def engine_config(self, config: Config, arguments: Config) -> Config:
        """Notes the script's config, and gives one without what cannot be dry-run."""
        config = as_modelled(super().engine_config(config, arguments), self._hardware)
        for key in (f"{ZERO}.offload_optimizer.device", f"{ZERO}.offload_param.device"):
            if get_key(config, key) == "nvme":
                set_key(config, key, "cpu")
        return config

    def watch(self, engine: DeepSpeedEngine) -> None:
        self._data.is_preparing = False
        attach_hooks(engine, [self._evaluations])
        super().watch(engine)

    def after_backward(self) -> None:
        self.after_step()


class ScriptSteps(Hooks):
    """Makes a script's loop look to a dry run as our own does."""

    def __init__(self, frameworks: Frameworks, device: DryDevice, data: RealData, steps: Steps) -> None:
        self._frameworks = frameworks
        self._device = device
        self._data = data
        self._steps = steps
        self._engine: DeepSpeedEngine = None

    def on_attach(self, engine: DeepSpeedEngine) -> None:
        self._engine = engine
        self._data.is_preparing = False
        self._expect_a_forward_pass()

    def after_backward(self) -> None:
        """Accelerate calls `step` only at the end of an update, so its other micro steps end here."""
        if self._frameworks.framework != "deepspeed" and not self._engine.is_gradient_accumulation_boundary():
            self._steps.before_step()
            self._steps.after_step()
            self._expect_a_forward_pass()

    def after_step(self) -> None:
        self._expect_a_forward_pass()

    def _expect_a_forward_pass(self) -> None:
        """What the script allocates before it calls the engine, as for a teacher's pass, is an activation too."""
        self._device.categories.phase = "forward"
