"""The winning candidate, in the terms that every export needs."""

import copy
import math
from collections.abc import Container
from dataclasses import dataclass

from autotune.export.knob_code import KnobCode
from autotune.knobs.families.attention import ATTENTION
from autotune.knobs.families.checkpointing import CHECKPOINTING, OFFLOAD_ACTIVATIONS
from autotune.knobs.families.compile import COMPILE, DEEPCOMPILE
from autotune.knobs.families.offload import OFFLOADS
from autotune.knobs.families.optimizer import OPTIMIZER
from autotune.knobs.families.sequence_parallel import SEQUENCE_PARALLEL
from autotune.knobs.families.zero import ZERO_STAGE
from autotune.knobs.knob import Knob
from autotune.knobs.registry import is_optional, knobs_in
from autotune.knobs.task_steps import task_of_setup
from autotune.launch.knob_variables import variables_of_knobs
from autotune.spec.data import Config, flatten, get_key, set_key
from autotune.spec.deepspeed_keys import ACCUMULATION_KEY, BATCH_KEYS, MESH_KEY, MICRO_BATCH_KEY, ZERO
from autotune.spec.notes import Note
from autotune.spec.optimizer_config import CLIENT_OPTIMIZER
from autotune.spec.outcome import Best
from autotune.spec.setup import Setup
from autotune.spec.task import Task

ALL_LINEAR = "all-linear"  # PEFT's word for adapting every linear layer
_RATE_AND_DECAY_KEYS = ("optimizer.params.lr", "optimizer.params.weight_decay")
_STOCK_KEYS = ("gradient_clipping", "optimizer.params.betas", "optimizer.params.eps")


@dataclass(frozen=True)
class Winner:
    """A run's best config, together with the job that it won and the run's notes."""

    best: Best
    setup: Setup
    notes: list[Note]

    @property
    def task(self) -> Task:
        """The objective, the weights' format and the frozen parts that the job asked for."""
        return task_of_setup(self.setup)

    @property
    def zero_stage(self) -> int:
        """The ZeRO stage."""
        return ZERO_STAGE.of(self.best.knobs)

    @property
    def micro_batch(self) -> int:
        """The number of samples that a rank takes in one forward pass."""
        return int(self.best.ds_config[MICRO_BATCH_KEY])

    @property
    def accumulation(self) -> int:
        """The number of micro steps in an update."""
        return int(self.best.ds_config[ACCUMULATION_KEY])

    @property
    def nodes(self) -> int:
        """The number of hosts that the ranks are on."""
        return math.ceil(self.setup.dims.ranks / self.setup.ranks_per_node)

    @property
    def checkpoint_every(self) -> int:
        """The n of "every n-th layer is checkpointed", or 0 if none is."""
        return CHECKPOINTING.every(self.best.knobs)

    @property
    def is_reentrant(self) -> bool:
        """Whether the checkpoints are of torch's older kind."""
        return CHECKPOINTING.is_reentrant(self.best.knobs, self.setup)

    @property
    def offloads_activations(self) -> bool:
        """Whether the checkpoints are kept on the host."""
        return CHECKPOINTING.is_on(self.best.knobs) and OFFLOAD_ACTIVATIONS.is_on(self.best.knobs)

    @property
    def compiles(self) -> bool:
        """Whether the model is compiled."""
        return COMPILE.is_on(self.best.knobs)

    @property
    def deep_compiles(self) -> bool:
        """Whether it is DeepCompile that does so, which only an engine can start."""
        return self.best.knobs.get(COMPILE.name) == DEEPCOMPILE

    @property
    def attention(self) -> str | None:
        """The attention implementation, or None if the model has no such setting."""
        return self._word_for(ATTENTION)

    @property
    def is_hugging_face(self) -> bool:
        """Whether the model is one of transformers'."""
        return bool(self.setup.model or self.setup.facts.attentions)

    @property
    def has_optimizer_block(self) -> bool:
        """Whether DeepSpeed makes the optimizer from its config."""
        return bool(self.best.ds_config.get("optimizer"))

    @property
    def optimizer(self) -> str | None:
        """The optimizer that ran, or None if it is the user's own."""
        script = self.setup.script
        if script and OPTIMIZER.name in script.survey.pinned:  # only the script knows its settings and its groups
            return None
        return self._word_for(OPTIMIZER)

    @property
    def client_optimizer(self) -> str | None:
        """The optimizer that the framework must make. None where DeepSpeed does, or where it is the user's own."""
        return None if self.has_optimizer_block else self.optimizer

    @property
    def client_settings(self) -> Config:
        """The settings of the client optimizer, as far as the user's config stated them."""
        settings = get_key(self.best.ds_config, f"{CLIENT_OPTIMIZER}.params", {})
        return {name: value for name, value in settings.items() if not self._is_assumed(f"optimizer.params.{name}")}

    @property
    def code(self) -> KnobCode:
        """The knobs that bring lines of their own for `tuned.py`."""
        return KnobCode.of(self.setup, self.best.knobs)

    @property
    def environment(self) -> dict[str, str]:
        """The variables that the trials' ranks were started with."""
        return self.best.environment | variables_of_knobs(self.best.knobs, self.best.environment)

    @property
    def knobs_left_to_the_user(self) -> list[Knob]:
        """The knobs whose values no export applies: they are no default, and have no key, code or variable.

        Only an optional knob can be one, because each framework's export knows those of the first release.
        """
        left = []
        for knob in knobs_in(self.best.knobs):
            value = self.best.knobs[knob.name]
            if not is_optional(knob.name) or knob.key or knob.model_code(value) or knob.environment(value):
                continue
            default = knob.base_value(self.setup) if knob.default is None else knob.resolve(knob.default, self.setup)
            if value != default:
                left.append(knob)
        return left

    @property
    def assumed(self) -> Config:
        """The values in the config that are stand-ins for the user's own."""
        return {key: value for key, value in flatten(self.best.ds_config).items() if self._is_assumed(key)}

    def config(self, auto_keys: Container[str] = ()) -> Config:
        """Gives the DeepSpeed config, with "auto" again in those of `auto_keys` that were only assumed."""
        config = copy.deepcopy(self.best.ds_config)
        config.pop(CLIENT_OPTIMIZER, None)
        if SEQUENCE_PARALLEL in self.code.knobs:
            config.pop(MESH_KEY, None)
        # Spelt out, because Lightning and other DeepSpeeds have other defaults than the ones that were measured.
        config.setdefault("gradient_clipping", self.setup.capabilities.default_clipping)
        for offload in OFFLOADS:
            if get_key(config, offload.key, offload.off_value) != offload.off_value:
                config[ZERO][offload.name].setdefault("pin_memory", self.setup.capabilities.pins_memory_by_default)
        for key in self.assumed:
            if key in auto_keys:
                set_key(config, key, "auto")
        return config

    def _word_for(self, knob: Knob) -> str | None:
        return str(self.best.knobs[knob.name]) if knob.name in self.best.knobs else None

    def _is_assumed(self, key: str) -> bool:
        if key in self.setup.assumed_keys:
            # "auto" would undo a size that was tuned. For the batch sizes, an argument brings the tuned value back.
            is_a_knobs = any(knob.key == key for knob in knobs_in(self.best.knobs)) and key not in BATCH_KEYS
            return not is_a_knobs or get_key(self.best.ds_config, key) == get_key(self.setup.base, key)
        if key in _RATE_AND_DECAY_KEYS:
            return not self._user_gave_an_optimizer()
        return self.setup.base_is_stock and key in _STOCK_KEYS

    def _user_gave_an_optimizer(self) -> bool:
        base = self.setup.base
        return not self.setup.base_is_stock and bool(base.get("optimizer") or base.get(CLIENT_OPTIMIZER))
