"""Watches the script train as it stands, to learn what its baseline is and which knobs reach it."""

import copy
import json
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from autotune.spec.data import Candidate, Config, get_key, set_key
from autotune.spec.knobs import divisors
from autotune.spec.optimizer_block import TORCH_OPTIMIZERS, optimizer_is_a_knob
from autotune.spec.workload import Survey
from autotune.training.batch import holds_tokens, main_input
from autotune.training.device import Device
from autotune.training.layers import hugging_face_part, layers_of
from autotune.training.lora import adapters_of
from autotune.training.model_knobs import read_model_knobs, set_checkpointing
from autotune.training.optimizers import optimizer_name
from autotune.training.script.frameworks import Frameworks

_MICRO, _ACCUMULATION = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
_LEAST_BATCHES, _ENOUGH_BATCHES, _ENOUGH_SECONDS = 4, 16, 5.0
_LEANEST = {
    "stage": 3,
    "reduce_bucket_size": 100_000,
    "stage3_prefetch_bucket_size": 0,
    "stage3_max_reuse_distance": 0,
    "offload_optimizer": {"device": "cpu"},
    "offload_param": {"device": "cpu"},
}


class Surveyor:
    def __init__(self, frameworks: Frameworks, device: Device, finish: Callable[[], None], is_lean: bool) -> None:
        self._frameworks, self._device, self._finish = frameworks, device, finish
        self._is_lean = is_lean
        self._knobs: Candidate = {}
        self._config: Config = {}
        self._model: Any = None
        self._optimizer: Any = None
        self._engine: Any = None
        self._tried_micro_batch: int | None = None
        self._rows: list[int] = []
        self._lengths: list[int] = []
        self._found: Config = {}

    def engine_config(self, config: Config, arguments: Config) -> Config:
        """Notes the script's config, and gives one that tests the data loader and compiles no op."""
        self._model, self._optimizer = arguments["model"], arguments.get("optimizer")
        self._config, config = _with_batch_sizes(config), _with_batch_sizes(config)
        if self._frameworks.framework == "deepspeed":
            micro, device_batch = config[_MICRO], config[_MICRO] * config[_ACCUMULATION]
            if other := next((size for size in divisors(device_batch) if size != micro), None):
                self._tried_micro_batch = config[_MICRO] = other
                config[_ACCUMULATION] = device_batch // other
        if self._optimizer is None and config.get("optimizer") and optimizer_is_a_knob(config):
            set_key(config, "optimizer.params.torch_adam", True)
        if self._is_lean:
            config |= {"zero_optimization": copy.deepcopy(_LEANEST), "zero_force_ds_cpu_optimizer": False}
        return config

    def attach(self, engine: Any) -> None:
        self._engine, started, forward, step = engine, time.monotonic(), engine.forward, engine.step

        def noted_forward(*args: Any, **kwargs: Any) -> Any:
            if not self._knobs:
                self._knobs = self._model_knobs()
                if self._is_lean and getattr(hugging_face_part(self._model), "supports_gradient_checkpointing", False):
                    set_checkpointing(self._model, {"checkpointing": True})
            if torch.is_grad_enabled() and (tensor := main_input([kwargs, args])) is not None:
                self._rows.append(len(tensor))
                self._lengths += tensor.shape[1:2]
                self._found = {"has_input_ids": "input_ids" in kwargs, "has_tokens": holds_tokens(tensor)}
            return forward(*args, **kwargs)

        def noted_step(*args: Any, **kwargs: Any) -> None:
            step(*args, **kwargs)
            is_enough = engine.micro_steps >= _ENOUGH_BATCHES or len(self._rows) >= (
                _LEAST_BATCHES if time.monotonic() - started > _ENOUGH_SECONDS else _ENOUGH_BATCHES
            )
            if self._device.highest([float(is_enough)])[0]:
                if self._lengths:
                    shortest, longest = self._device.highest([-min(self._lengths), max(self._lengths)])
                    self._lengths += [int(-shortest), int(longest)]
                self._finish()

        engine.forward, engine.step = noted_forward, noted_step

    def report(self) -> Config:
        """Fields of a `RankReport`, as far as the script got."""
        return {} if self._model is None else {"live": {"survey": self._survey().model_dump(mode="json")}}

    def _survey(self) -> Survey:
        from autotune.training.probe import facts_of

        frameworks, config, facts = self._frameworks, copy.deepcopy(self._config), facts_of(self._model)
        sets_accumulation = self._sets_accumulation()
        knobs, pinned = self._knobs or self._model_knobs(), {}
        if reason := self._why_micro_batch_is_fixed(sets_accumulation):
            pinned["micro_batch"] = reason
            if frameworks.framework == "deepspeed" and self._rows:
                config[_MICRO] = max(self._rows)
        config["train_batch_size"] = config[_MICRO] * config[_ACCUMULATION] * dist.get_world_size()
        if frameworks.calls_zero_init:
            pinned["zero_stage"] = "the script builds its model under zero.Init"
        if knobs["compile"]:
            pinned["compile"] = "the script compiles its model itself"
        if knobs.get("attention") not in (None, *facts.attentions):
            pinned["attention"] = f"the script uses {knobs.pop('attention')}"
        if not hugging_face_part(self._model):
            pinned["checkpointing"] = "the model is not a Hugging Face model"
        self._note_optimizer(config, knobs, pinned)
        return Survey(
            framework=frameworks.framework,
            ds_config=config,
            auto_keys=sorted(set(frameworks.auto_keys)),
            facts=facts,
            model=self._model_config(),
            lora=adapters_of(self._model),
            knobs=knobs,
            pinned=pinned,
            sets_accumulation=sets_accumulation,
            has_evaluation=frameworks.trainer is not None and frameworks.trainer.eval_dataset is not None,
            shortest=min(self._lengths, default=None),
            longest=max(self._lengths, default=None),
            **self._found,
        )

    def _sets_accumulation(self) -> bool:
        if self._frameworks.framework != "deepspeed" or not self._engine:
            return self._frameworks.framework == "accelerate"
        engine = self._engine
        return engine._is_gradient_accumulation_boundary is not None or not engine.managed_gradient_accumulation()

    def _why_micro_batch_is_fixed(self, sets_accumulation: bool) -> str | None:
        if trainer := self._frameworks.trainer:
            follows = not self._rows or max(self._rows) == trainer.args.per_device_train_batch_size
        else:
            follows = self._tried_micro_batch is not None and max(self._rows, default=0) == self._tried_micro_batch
        if not follows:
            return "the script's data loader has a batch size of its own"
        return "the script decides itself when to update" if sets_accumulation else None

    def _model_knobs(self) -> Candidate:
        live = read_model_knobs(self._model)
        layers, checkpointed = len(layers_of(self._model)), live.pop("checkpointed_layers")
        every = next((n for n in range(1, layers + 1) if -(-layers // n) <= checkpointed), 0)
        return {**live, "checkpointing": every if every > 1 else bool(every)}

    def _note_optimizer(self, config: Config, knobs: Candidate, pinned: dict[str, str]) -> None:
        if self._optimizer is None:
            return
        config.pop("optimizer", None)  # DeepSpeed ignores it beside the script's own
        is_adamw = type(self._optimizer).__name__ in ("AdamW", "FusedAdam", "DeepSpeedCPUAdam")
        if is_adamw:
            knobs["optimizer"] = optimizer_name(self._optimizer)
        if not (is_adamw and self._frameworks.trainer_makes_optimizer):
            pinned["optimizer"] = f"the script makes its own {type(self._optimizer).__name__}"
            if knobs.get("optimizer") not in TORCH_OPTIMIZERS:
                pinned["offload_optimizer"] = "the script's optimizer works only where its state is today"

    def _model_config(self) -> Config:
        pretrained = hugging_face_part(self._model)
        if not pretrained or not self._found.get("has_tokens") or getattr(pretrained, "is_quantized", False):
            return {}
        config: Config = json.loads(pretrained.config.to_json_string(use_diff=False))
        return config | {"architectures": [type(pretrained).__name__]}


def _with_batch_sizes(given: Config) -> Config:
    """With the sizes that DeepSpeed would derive, and without what only Accelerate's bookkeeping put in."""
    config = copy.deepcopy(given)
    if config.get("steps_per_print") == float("inf"):
        del config["steps_per_print"]
    total, micro, accumulation = (get_key(config, key) for key in ("train_batch_size", _MICRO, _ACCUMULATION))
    device_batch = total // dist.get_world_size() if total else None
    config[_MICRO] = micro or (device_batch or 1) // (accumulation or 1)
    config[_ACCUMULATION] = accumulation or max(1, (device_batch or 1) // max(1, config[_MICRO]))
    return config
