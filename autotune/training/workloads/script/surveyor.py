"""Watches the script train as it stands, to learn what its baseline is and which knobs reach it."""

import argparse
import copy
import inspect
import math
import time
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from deepspeed import DeepSpeedEngine

from autotune.spec.data import Candidate, Config, set_key
from autotune.spec.deepspeed_keys import ACCUMULATION_KEY, GLOBAL_BATCH_KEY, MICRO_BATCH_KEY, ZERO
from autotune.spec.optimizer_config import TORCH_OPTIMIZERS, optimizer_is_a_knob
from autotune.spec.parallel import SEQUENCE_PARALLEL
from autotune.spec.survey import SurveyRequest
from autotune.spec.units import divisors
from autotune.spec.workload import Recipe, Survey, SurveyedBatch
from autotune.training.batch import by_name, holds_tokens, main_input
from autotune.training.compat.deepspeed_api import counts_micro_steps
from autotune.training.compat.parallel_api import has_tp_model_init
from autotune.training.compat.patching import wrap
from autotune.training.compat.transformers_api import checkpointing_name
from autotune.training.devices.device import Device
from autotune.training.hooks import attach_hooks
from autotune.training.layers import hugging_face_part
from autotune.training.live import MICRO_BATCH, OFFLOAD_OPTIMIZER, OPTIMIZER, ZERO_STAGE
from autotune.training.observer import Observation
from autotune.training.optimizers import optimizer_name
from autotune.training.patches.attention import ATTENTION
from autotune.training.patches.checkpointing import CHECKPOINTING
from autotune.training.patches.registry import read_values
from autotune.training.surveyed_batch import describe_batch
from autotune.training.workloads.script import lengths
from autotune.training.workloads.script.binding import Binding
from autotune.training.workloads.script.frameworks import Frameworks
from autotune.training.workloads.script.loaders import LoaderWatch
from autotune.training.workloads.script.own_knobs import OwnKnobs
from autotune.training.workloads.script.own_layout import (
    SEQUENCE_KEY,
    TENSOR_KEY,
    OwnLayout,
    own_layout,
    with_batch_sizes,
)
from autotune.training.workloads.script.own_loss import OwnLoss
from autotune.training.workloads.script.padding import Padding
from autotune.training.workloads.script.process_group import early_variables
from autotune.training.workloads.script.run import ScriptEnded, ScriptRun, ScriptWatcher
from autotune.training.workloads.script.whole_model import WholeModel
from autotune.training.workloads.workload import ExitRank

# More batches show more of their lengths. A slow script is left after fewer, so that the user does not wait for them.
_ENOUGH_BATCHES = 16
_ENOUGH_SLOW_BATCHES = 4
_SLOW_SECONDS = 5.0
# For a script whose own config runs out of memory.
_LEANEST_ZERO = {
    "stage": 3,
    "reduce_bucket_size": 100_000,
    "stage3_prefetch_bucket_size": 0,
    "stage3_max_reuse_distance": 0,
    "offload_optimizer": {"device": "cpu"},
    "offload_param": {"device": "cpu"},
}
_ADAMW_CLASSES = ("AdamW", "FusedAdam", "DeepSpeedCPUAdam")
_RECIPES_BY_PACKAGE: dict[str, Recipe] = {"llamafactory": "llama-factory", "axolotl": "axolotl", "swift": "swift"}


def run_survey(request: SurveyRequest, device: Device, exit_rank: ExitRank) -> Observation:
    """Runs one rank of a survey, which ends through `exit_rank`. It returns only if the script could not be started."""
    try:
        frameworks = Frameworks(request.device, Binding(request.fallback_config))
        ScriptRun(request.launch, frameworks, Surveyor(request, frameworks, device, exit_rank)).run()
    except Exception as error:
        return Observation({}, error)


class Surveyor(ScriptWatcher):
    """Notes the script's config, model, optimizer and first batches, and makes a `Survey` of them."""

    def __init__(self, request: SurveyRequest, frameworks: Frameworks, device: Device, exit_rank: ExitRank) -> None:
        self._request = request
        self._frameworks = frameworks
        self._device = device
        self._exit_rank = exit_rank
        self._parsers: list[argparse.ArgumentParser] = []
        wrap("argparse", "ArgumentParser.__init__", self._note_parser)
        if has_tp_model_init():
            wrap("deepspeed", "tp_model_init", self._note_tensor_parallelism)
        self._variables_at_start = early_variables()
        self._loaders = LoaderWatch(frameworks)
        self._whole_model: WholeModel | None = None  # where the script's engine will hold only a part of it
        self._tensor_size: int | None = None  # that the script has asked for by a call
        # From the call of `deepspeed.initialize`:
        self._limits: dict[str, int] = {}
        self._training_data: Any = None
        self._config: Config = {}
        self._layout = OwnLayout(request.dims, request.dims)
        self._model: Any = None
        self._optimizer: torch.optim.Optimizer | None = None
        self._engine: DeepSpeedEngine = None
        self._started = 0.0
        self._tried_micro_batch: int | None = None
        # From the batches:
        self._knobs: Candidate = {}
        self._rows: list[int] = []
        self._lengths: list[int] = []
        self._has_input_ids = False
        self._has_tokens = False
        self._has_positions = False
        self._batch: SurveyedBatch | None = None
        self._loss = OwnLoss()
        self._padding = Padding()
        self._padding_share: float | None = None

    def engine_config(self, config: Config, arguments: Config) -> Config:
        """Notes the script's config, and gives one that tests the data loader and compiles no op."""
        self._model = arguments["model"]
        self._optimizer = arguments.get("optimizer")
        self._limits = lengths.stated_limits()
        self._training_data = arguments.get("training_data")
        self._note_config(config, arguments)
        config = copy.deepcopy(self._config)
        if self._frameworks.framework == "deepspeed":
            self._try_another_micro_batch(config)
        if self._optimizer is None and config.get("optimizer") and optimizer_is_a_knob(config):
            set_key(config, "optimizer.params.torch_adam", True)
        if self._request.is_lean:
            config[ZERO] = copy.deepcopy(_LEANEST_ZERO)
            config["zero_force_ds_cpu_optimizer"] = False
        return config

    def watch(self, engine: DeepSpeedEngine) -> None:
        self._engine = engine
        self._started = time.monotonic()
        attach_hooks(engine, [self, self._loss])

    def finish(self, error: Exception | None = None) -> NoReturn:
        findings: Config = {}
        try:
            if self._request.device == "cpu":
                self._device.end_warm_up()  # the meter would refuse even the smallest tensor that a survey needs
            if self._model is not None:
                findings["survey"] = self._survey()
        except Exception as problem:  # it must not reach the script, which might go on
            error = error or problem
        self._exit_rank(Observation(findings, error))

    def before_forward(self, args: tuple[Any, ...], kwargs: Config) -> None:
        if not self._knobs:
            self._knobs = read_values(self._model)
            can_checkpoint = getattr(hugging_face_part(self._model), "supports_gradient_checkpointing", False)
            if self._request.is_lean and can_checkpoint:
                CHECKPOINTING.apply(self._model, {CHECKPOINTING.name: True})
        tensor = main_input([kwargs, args])
        if tensor is None or not torch.is_grad_enabled():
            return
        self._rows.append(len(tensor))
        if tensor.dim() > 1:
            self._lengths.append(tensor.shape[1] * self._layout.slices)
        self._has_positions = kwargs.get("position_ids") is not None
        self._padding.note(tensor, kwargs.get("attention_mask"))
        batch = by_name(self._model, args, kwargs)
        self._has_input_ids = "input_ids" in batch
        if batch and not self._batch:
            self._batch = describe_batch(batch, self._model)
        self._has_tokens = holds_tokens(tensor)

    def after_step(self) -> None:
        some_rank_has_enough = self._device.highest([float(self._has_seen_enough())])[0]
        if not some_rank_has_enough:
            return
        if self._lengths:  # add the extremes that the other ranks have seen
            negated_shortest, longest = self._device.highest([-min(self._lengths), max(self._lengths)])
            self._lengths += [int(-negated_shortest), int(longest)]
        has_other_batches = max(self._rows, default=0) == self._tried_micro_batch
        own_rows = self._config[MICRO_BATCH_KEY] if has_other_batches else None
        self._padding_share = self._padding.share_over_ranks(self._device.name, own_rows)
        self.finish()

    def _note_parser(self, init: Callable[..., None], parser: Any, args: tuple[Any, ...], kwargs: Config) -> None:
        init(*args, **kwargs)
        self._parsers.append(parser)

    def _note_tensor_parallelism(self, init: Callable[..., Any], _: Any, args: tuple[Any, ...], kwargs: Config) -> Any:
        """An older DeepSpeed splits the model in this call."""
        given = inspect.signature(init).bind(*args, **kwargs).arguments
        self._whole_model = WholeModel.of(given["model"])
        self._tensor_size = given["tp_size"]
        return init(*args, **kwargs)

    def _note_config(self, given: Config, arguments: Config) -> None:
        config = copy.deepcopy(given)
        if self._tensor_size:
            set_key(config, TENSOR_KEY, self._tensor_size)
        try:
            self._layout = own_layout(self._request.gpus, config, arguments, self._frameworks)
        except ScriptEnded as refusal:  # it must not reach the script, which might go on
            self._exit_rank(Observation({}, refusal))
        self._config = with_batch_sizes(config, self._layout.counted)
        if self._layout.knobs and not self._whole_model:
            self._whole_model = WholeModel.of(self._model)

    def _try_another_micro_batch(self, config: Config) -> None:
        """Changes the config's micro batch, which shows whether the script's data loader follows it."""
        replica_batch = config[MICRO_BATCH_KEY] * config[ACCUMULATION_KEY]
        others = [size for size in divisors(replica_batch) if size != config[MICRO_BATCH_KEY]]
        if others:
            self._tried_micro_batch = others[0]
            config[MICRO_BATCH_KEY] = others[0]
            config[ACCUMULATION_KEY] = replica_batch // others[0]

    def _has_seen_enough(self) -> bool:
        is_slow = time.monotonic() - self._started > _SLOW_SECONDS
        enough = _ENOUGH_SLOW_BATCHES if is_slow else _ENOUGH_BATCHES
        return len(self._rows) >= enough or self._engine.micro_steps >= _ENOUGH_BATCHES

    # Making the survey

    def _survey(self) -> Survey:
        frameworks = self._frameworks
        samples_per_row = self._samples_per_row()
        self._lengths = [math.ceil(length / samples_per_row) for length in self._lengths]
        model = self._whole_model or WholeModel.of(self._model)
        config = copy.deepcopy(self._config)
        recipe = _RECIPES_BY_PACKAGE.get(type(frameworks.trainer).__module__.partition(".")[0])
        knobs = self._own_knobs(config, model, recipe)
        facts, model_config = model.facts, model.config if self._has_tokens else {}
        if self._layout.dims.sequence == 1:
            config.pop(SEQUENCE_KEY, None)  # it has split nothing, and would be taken for the baseline's size
        elif SEQUENCE_PARALLEL in facts.refusals:  # ours cannot stand in for the script's, in dry runs and checks
            refusals = {name: reason for name, reason in facts.refusals.items() if name != SEQUENCE_PARALLEL}
            facts, model_config = facts.model_copy(update={"refusals": refusals}), {}
        return Survey(
            framework=frameworks.framework,
            ds_config=config,
            auto_keys=sorted(set(frameworks.auto_keys)),
            facts=facts,
            model=model_config,
            lora=model.lora,
            knobs=knobs.values,
            pinned=knobs.pinned,
            in_own_code=knobs.in_own_code,
            sets_accumulation=self._sets_accumulation(),
            has_evaluation=frameworks.trainer is not None and frameworks.trainer.eval_dataset is not None,
            has_input_ids=self._has_input_ids,
            has_tokens=self._has_tokens,
            shortest=min(self._lengths, default=None),
            longest=max(self._lengths, default=None),
            **self._length_fields(),
            rows_per_sample=self._rows_per_sample() or 1,
            samples_per_row=samples_per_row,
            variables=dict(early_variables().items() - self._variables_at_start.items()),
            options=sorted({action.dest for parser in self._parsers for action in parser._actions}),
            has_no_config=frameworks.binding.has_no_config,
            checkpoints_in_code=bool(knobs.values.get(CHECKPOINTING.name)) and not self._trainer_checkpoints(),
            recipe=recipe,
            trl_trainer=_trl_trainer(frameworks.trainer),
            padding_share=self._padding_share,
            slices=self._layout.slices,
            batch=self._batch,
            generates_in_evaluation=frameworks.generates_in_evaluation,
        )

    def _own_knobs(self, config: Config, model: WholeModel, recipe: Recipe | None) -> OwnKnobs:
        """Finds the script's knobs, and corrects `config` where the script trains with something else."""
        knobs = OwnKnobs(self._knobs or read_values(self._model))
        self._note_batch_sizes(config, knobs.pinned)
        if self._frameworks.calls_zero_init:
            knobs.pinned[ZERO_STAGE] = "the script builds its model under zero.Init"
        knobs.note_patches(self._model, model.facts)
        has_replicas = self._layout.dims.replica > 1
        knobs.note_layout(self._layout, self._loaders.why_no_replicas(has_replicas, self._sets_accumulation()))
        knobs.note_loss(self._loss, model.facts, has_recipe=bool(recipe))
        self._note_optimizer(config, knobs.values, knobs.pinned)
        if recipe == "axolotl":
            knobs.pinned.setdefault(ATTENTION.name, "Axolotl patches the model to suit it, as it loads")
        return knobs

    def _trainer_checkpoints(self) -> bool:
        trainer = self._frameworks.trainer
        return bool(trainer and getattr(trainer.args, checkpointing_name()))

    def _length_fields(self) -> Config:
        if not self._has_input_ids:  # then no batch can be stretched
            return {}
        if self._layout.slices > 1 and len(set(self._lengths)) == 1:  # DeepSpeed's Ulysses may take no other length
            return {}
        fields = lengths.limit_fields(self._limits, max(self._lengths, default=0))
        if dist.get_rank() == 0:  # whose survey is the one that counts
            dataset = self._frameworks.dataset if self._training_data is None else self._training_data
            fields["longest_row"] = lengths.longest_row(getattr(self._frameworks.trainer, "train_dataset", dataset))
        return fields

    def _samples_per_row(self) -> int:
        """Gives the Trainer's micro batch if its collator flattens that into one row, to do without padding."""
        trainer = self._frameworks.trainer
        is_flattened = trainer and self._has_positions and set(self._rows) == {1} and self._layout.slices == 1
        return trainer.args.per_device_train_batch_size if is_flattened else 1

    def _rows_per_sample(self) -> int | None:
        """Gives the rows that the Trainer's loader makes of a sample, or None if its batches are of another size."""
        trainer = self._frameworks.trainer
        if not trainer or not self._rows:
            return None
        samples = trainer.args.per_device_train_batch_size
        rows, remainder = divmod(max(self._rows), samples)
        loaded = getattr(trainer.callback_handler.train_dataloader, "total_batch_size", None)
        follows = rows == 1 or loaded == self._layout.dims.global_batch(samples, accumulation=1)
        return rows if follows and not remainder else None

    def _note_batch_sizes(self, config: Config, pinned: dict[str, str]) -> None:
        if not self._loader_follows_the_micro_batch():
            pinned[MICRO_BATCH] = "the script's data loader has a batch size of its own"
        elif self._sets_accumulation():
            pinned[MICRO_BATCH] = "the script decides itself when to update"
        if MICRO_BATCH in pinned and self._frameworks.framework == "deepspeed" and self._rows:
            config[MICRO_BATCH_KEY] = max(self._rows)
        config[GLOBAL_BATCH_KEY] = self._layout.dims.global_batch(config[MICRO_BATCH_KEY], config[ACCUMULATION_KEY])

    def _loader_follows_the_micro_batch(self) -> bool:
        trainer = self._frameworks.trainer
        if trainer:
            return not self._rows or bool(self._rows_per_sample())
        return max(self._rows, default=0) == self._tried_micro_batch

    def _sets_accumulation(self) -> bool:
        """Tells whether the script, and not the config, says when to update."""
        engine = self._engine
        if self._frameworks.framework != "deepspeed" or engine is None:
            return self._frameworks.framework == "accelerate"
        return engine._is_gradient_accumulation_boundary is not None or not counts_micro_steps(engine)

    def _note_optimizer(self, config: Config, knobs: Candidate, pinned: dict[str, str]) -> None:
        if self._optimizer is None:
            return
        config.pop("optimizer", None)  # DeepSpeed ignores it beside the script's own
        class_name = type(self._optimizer).__name__
        if class_name in _ADAMW_CLASSES:
            knobs[OPTIMIZER] = optimizer_name(self._optimizer)
            if self._frameworks.trainer_makes_optimizer:
                return
        pinned[OPTIMIZER] = f"the script makes its own {class_name}"
        if knobs.get(OPTIMIZER) not in TORCH_OPTIMIZERS:
            pinned[OFFLOAD_OPTIMIZER] = "the script's optimizer works only where its state is today"


def _trl_trainer(trainer: object) -> str | None:
    names = [kind.__name__ for kind in type(trainer).__mro__ if kind.__module__.startswith("trl.")]
    return next(iter(names), None)
