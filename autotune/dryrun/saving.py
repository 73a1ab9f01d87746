"""Saves a checkpoint on the dry device, by the libraries' own code. Only the writing of files is replaced."""

import inspect
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from deepspeed import DeepSpeedEngine

from autotune.dryrun.host import HostWatch
from autotune.dryrun.ledger import Ledger
from autotune.spec.dry_run import DryRequest
from autotune.spec.estimate import COPIES_FOR_SAVING, Saver
from autotune.training.compat.patching import replaced
from autotune.training.compat.trainer_saving import in_the_files_layout
from autotune.training.layers import is_a
from autotune.training.portable.whole_weights import has_split_weights
from autotune.training.saving import has_whole_weights, leaves_out_frozen_weights, weights_to_save

_NO_FOLDER = f"{os.devnull}/checkpoint"  # nothing can be made there, should a write ever get past us
_MAX_REASON_LENGTH = 200


def saver_of(request: DryRequest) -> Saver:
    """Gives whose save is dry-run. Nearly all who train a Hugging Face model do so with the Trainer."""
    trial = request.trial
    if request.saver:
        return request.saver
    if trial.script:
        return trial.script.survey.framework
    return "deepspeed" if trial.factory else "trainer"


class DrySave:
    """One save: first the model's weights, and then DeepSpeed's checkpoint."""

    def __init__(self, saver: Saver, ledger: Ledger, host: HostWatch) -> None:
        self.saver = saver
        self.failure: str | None = None
        self._ledger = ledger
        self._host = host
        self._garbage: object = None

    def run(self, engine: DeepSpeedEngine) -> None:
        """Saves. A save that fails takes nothing from the figures of training, so its error is only noted."""
        began = len(self._ledger.on_device)
        self._ledger.hold_briefly(0, on_device=True, category="other")  # so that even a save of nothing has a moment
        files = _NoFiles(engine, self._host)
        try:
            self._host.begin("weights")
            has_weights = self._save_weights(engine, files)
            self._host.begin("checkpoint")
            # Without weights to write, the Trainer saves a checkpoint with the frozen ones in their place.
            _save_checkpoint(engine, files, has_weights and leaves_out_frozen_weights(engine, self.saver))
        except Exception as error:
            self.failure = " ".join(f"{type(error).__name__}: {error}".split())[:_MAX_REASON_LENGTH]
        for entry in self._ledger.on_device[began:]:
            if entry.category != COPIES_FOR_SAVING:
                entry.category = "parameters"  # a save allocates nothing else there

    def _save_weights(self, engine: DeepSpeedEngine, files: "_NoFiles") -> bool:
        weights = weights_to_save(engine, self.saver)
        if weights is None:
            return False
        if has_whole_weights(engine):
            self._host.note_copies(_tensors_in(weights), only_on_first_rank=False)
        else:
            self._host.note_gathered(_tensors_in(weights))
        if engine.zero_optimization_stage() == 3 and not has_split_weights(engine):
            # DeepSpeed leaves the dict in a reference cycle, and nobody can count on when Python collects that.
            self._garbage = weights
        if engine.global_rank != 0:
            return True
        if self.saver == "deepspeed":
            files.copy_through_the_host(weights, only_on_first_rank=True)
        elif is_a(engine.module, "PreTrainedModel"):
            written = in_the_files_layout(engine.module, weights)
            self._host.note_copies(_tensors_in(written), only_on_first_rank=True)
        return True


def _save_checkpoint(engine: DeepSpeedEngine, files: "_NoFiles", exclude_frozen_parameters: bool) -> None:
    save_checkpoint = inspect.unwrap(DeepSpeedEngine.save_checkpoint)  # in a script it is switched off
    with (
        replaced(engine, "checkpoint_engine", files),
        replaced(engine, "_copy_recovery_script", _do_nothing),
        replaced(engine, "_checkpoint_tag_validation", _do_nothing),  # it compares with the other ranks
    ):
        save_checkpoint(engine, _NO_FOLDER, save_latest=False, exclude_frozen_parameters=exclude_frozen_parameters)


def _do_nothing(*_: object, **__: object) -> None:
    pass


class _NoFiles:
    """Stands in for DeepSpeed's checkpoint engine. It takes the memory that `torch.save` takes, and writes nothing."""

    makedirs = create = commit = staticmethod(_do_nothing)

    def __init__(self, engine: DeepSpeedEngine, host: HostWatch) -> None:
        self._original = engine.checkpoint_engine
        self._host = host
        self._every_rank_writes_the_model = engine.zero_optimization_stage() == 3 or has_split_weights(engine)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def is_decoupled(self) -> bool:
        return False

    def save(self, state_dict: Mapping[str, Any], path: str) -> None:
        is_on_every_rank = self._every_rank_writes_the_model or "optimizer_state_dict" in state_dict
        self.copy_through_the_host(state_dict, only_on_first_rank=not is_on_every_rank)

    def copy_through_the_host(self, state: object, only_on_first_rank: bool) -> None:
        """torch copies one storage of the device at a time, and all of it, however little of it a tensor views."""
        sizes = [tensor.untyped_storage().nbytes() for tensor in _tensors_in(state) if not tensor.is_cpu]
        if sizes:
            self._host.hold_while_writing(max(sizes), only_on_first_rank)


def _tensors_in(state: object) -> Iterator[torch.Tensor]:
    if isinstance(state, torch.Tensor) and not state.is_meta:
        yield state
    elif isinstance(state, Mapping):
        yield from _tensors_in(list(state.values()))
    elif isinstance(state, list | tuple):
        for item in state:
            yield from _tensors_in(item)
