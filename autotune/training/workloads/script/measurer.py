"""Measures one candidate inside the script."""

import functools
import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from deepspeed import DeepSpeedEngine

from autotune.spec.data import Config, Value
from autotune.spec.trial import Trial
from autotune.spec.units import counted
from autotune.spec.workload import Survey
from autotune.training.batch import by_name, loss_of, main_input
from autotune.training.devices.device import Device
from autotune.training.failure import KnobIgnored
from autotune.training.live import MICRO_BATCH, OVERLAP_COMM, read_live
from autotune.training.observer import Observer
from autotune.training.patches.registry import PATCHES, patches_for
from autotune.training.stretching import Lengths, media_tokens, stretched, stretched_as_loaded
from autotune.training.workloads.script.frameworks import Frameworks
from autotune.training.workloads.script.loaded_batches import Fetch
from autotune.training.workloads.script.run import ScriptWatcher
from autotune.training.workloads.workload import ExitRank

_KINDS_OF_MICRO_STEP = 3  # the first, an ordinary one, and the last


class Measurer(ScriptWatcher):
    """Puts the candidate into the script's engine, checks that it holds, and counts the tokens for the observer."""

    def __init__(
        self,
        trial: Trial,
        survey: Survey,
        frameworks: Frameworks,
        device: Device,
        observer: Observer,
        exit_rank: ExitRank,
    ) -> None:
        self._trial = trial
        self._survey = survey
        self._frameworks = frameworks
        self._device = device
        self._observer = observer
        self._exit_rank = exit_rank
        # A knob that stays as the script has it is left alone.
        self._patches = [patch for patch in patches_for(trial.knobs) if patch.differs(trial.knobs, survey.knobs)]
        self._engine: DeepSpeedEngine = None
        self._default_rate: float | None = None
        self._has_checked_knobs = False
        self._tokens: list[int | torch.Tensor] = []  # for each micro step of the update under way
        self._short_batch: Config | None = None
        self._fetched = 0  # batches, in the last update of the warm-up
        self._longest_stretched = 0
        self._row_length = trial.seq_len * survey.samples_per_row
        self._full_length = math.ceil(self._row_length / survey.slices)  # of a row as the engine gets it

    def engine_config(self, config: Config, arguments: Config) -> Config:
        for patch in self._patches:
            patch.apply(arguments["model"], self._trial.knobs)
        if self._frameworks.framework == "deepspeed":
            return self._frameworks.binding.config()
        return config  # the framework has made it from the trial's

    def watch(self, engine: DeepSpeedEngine) -> None:
        self._engine = engine
        self._default_rate = engine.basic_optimizer.defaults.get("lr")
        for patch in self._patches:
            patch.apply_to_engine(engine, self._trial.knobs)
        # These are still the engine's own methods, so that no hook takes this update for one of the script's.
        unobserved = functools.partial(self._train_at_full_length, engine.forward, engine.backward, engine.step)
        self._observer.rehearse("backward", unobserved)
        if self._survey.has_evaluation:
            self._observer.rehearse("evaluate", self._frameworks.evaluate)
        self._observer.share_of_tokens = self._share_of_tokens
        self._observer.attach(engine, self)

    def finish(self, error: Exception | None = None) -> NoReturn:
        self._exit_rank(self._observer.conclude(error))

    def why_too_early(self) -> str | None:
        applied = self._observer.applied_updates
        needed = self._trial.length.warm_up + 1
        if applied < needed:
            return f"the script ended after {counted(applied, 'update')}, and a trial needs {needed}"
        return None

    def change_batch(self, fetch: Fetch) -> Any:
        """Gives the script's next batch. The last few of the warm-up have the full length, which may come hours in."""
        batch = fetch()
        if self._engine is None:
            return batch
        is_stretched = self._is_time_to_stretch()
        is_cut = self._trial.seq_len < (self._survey.longest or 0)  # only where a dry run tries a shorter length
        if not is_stretched and not is_cut:
            return batch
        lengths = Lengths(
            least=self._row_length if is_stretched else 0,
            most=self._row_length if is_cut else math.inf,
            samples_per_row=self._survey.samples_per_row,
        )
        return stretched_as_loaded(batch, lengths, media_tokens(self._engine.module))

    @property
    def has_met_the_full_length(self) -> bool:
        """Whether stretched batches came to the engine as they were meant. A script may take off a last token."""
        return max(1, self._full_length - 1) <= self._longest_stretched < 2 * self._full_length

    def before_forward(self, args: tuple[Any, ...], kwargs: Config) -> None:
        if not torch.is_grad_enabled():
            return
        tensor = main_input([kwargs, args])
        if not self._has_checked_knobs:
            self._has_checked_knobs = True
            self._check_knobs(tensor)
        if tensor is None:
            return
        self._tokens.append(self._count_tokens(tensor, kwargs.get("attention_mask")))
        if self._fetched and tensor.dim() > 1:
            self._longest_stretched = max(self._longest_stretched, tensor.shape[1])
        if self.has_met_the_full_length:
            self._short_batch = None
        if not self._short_batch and not self._observer.applied_updates:
            batch = by_name(self._engine.module, args, kwargs)
            if "input_ids" in batch and tensor.shape[1] < self._full_length:
                self._short_batch = batch

    def before_step(self) -> None:
        for group in self._engine.basic_optimizer.param_groups:  # in a schedule's warm-up, no weight would change
            group["lr"] = group.get("initial_lr") or self._default_rate or group.get("lr")

    def after_step(self) -> None:
        if self._observer.done:
            self.finish()

    def _is_time_to_stretch(self) -> bool:
        if self._observer.applied_updates != self._trial.length.warm_up - 1:
            return False
        accumulation = self._trial.accumulation_run
        steps_left = accumulation - self._fetched % accumulation
        self._fetched += 1
        return steps_left <= _KINDS_OF_MICRO_STEP

    def _check_knobs(self, tensor: torch.Tensor | None) -> None:
        live = read_live(self._engine)
        if MICRO_BATCH not in self._survey.pinned and tensor is not None:
            live[MICRO_BATCH] = len(tensor) // self._survey.rows_per_sample
        for name, wanted in self._trial.knobs.items():
            if name in live and name not in self._survey.in_own_code and not _took_effect(name, wanted, live[name]):
                raise KnobIgnored(f"{name}={wanted} did not take effect: the script runs with {live[name]}")

    def _count_tokens(self, tensor: torch.Tensor, mask: Any) -> int | torch.Tensor:
        """A count from the mask stays a tensor, because reading it would wait for the device."""
        if not self._survey.has_tokens:
            return len(tensor) * self._trial.seq_len
        is_padded = self._survey.lengths_vary and getattr(mask, "shape", None) == tensor.shape
        if is_padded:  # padding is no work done, and a larger micro batch has more of it
            return mask.ne(0).sum()
        return tensor.numel()

    def _share_of_tokens(self) -> float:
        """Gives the share of a full update's tokens that all ranks together had in the one just ended."""
        trial = self._trial
        self._check_accumulation()
        full_on_a_replica = trial.accumulation_run * trial.micro_batch * trial.seq_len
        own_share = float(sum(self._tokens)) * self._survey.slices / full_on_a_replica
        shares = torch.tensor(own_share or 1.0, device=self._device.name)  # an update without a count is taken as full
        dist.all_reduce(shares)
        self._tokens = []
        return float(shares) / trial.dims.ranks  # the ranks of a replica have all counted its tokens

    def _check_accumulation(self) -> None:
        """Fewer replicas keep the global batch only if the script's first update took as many more micro steps."""
        wanted, taken = self._trial.accumulation_run, len(self._tokens)
        is_first = not self._observer.applied_updates
        if is_first and 0 < taken < wanted and self._survey.needs_shared_batches(self._trial.knobs):
            raise KnobIgnored(f"an accumulation of {wanted} did not take effect: the script updates after {taken}")

    def _train_at_full_length(
        self, forward: Callable[..., Any], backward: Callable[..., Any], step: Callable[[], None]
    ) -> None:
        """Runs one update on a batch stretched to the longest sequence, which the script may meet only hours in."""
        engine = self._engine
        batch = self._short_batch
        self._short_batch = None
        some_rank_has_none = self._device.highest([float(not batch)])[0]
        if some_rank_has_none or not batch:
            return
        own_slice = dist.get_rank() % self._survey.slices
        first_position, media = own_slice * self._full_length, media_tokens(engine.module)
        batch = stretched(batch, self._full_length, media, first_position, self._survey.samples_per_row)
        own_boundary = engine._is_gradient_accumulation_boundary
        own_micro_steps = engine.micro_steps
        # Under accumulation, the second micro step meets the first one's gradients.
        boundaries = [False, True] if self._trial.accumulation > 1 else [True]
        for is_boundary in boundaries:
            engine.set_gradient_accumulation_boundary(is_boundary)
            backward(loss_of(forward(**batch)))
            step()
        engine._is_gradient_accumulation_boundary = own_boundary
        engine.micro_steps = own_micro_steps


def _took_effect(name: str, wanted: Value, live: Value) -> bool:
    if name in PATCHES:
        return PATCHES[name].took_effect(wanted, live)
    return name == OVERLAP_COMM or live == wanted  # a CPU turns that one off
