"""A workload from the user's own Python functions."""

import base64
import itertools
import pickle
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from autotune.spec.data import Config
from autotune.spec.errors import BadInput
from autotune.spec.trial import Trial
from autotune.spec.workload import Factory
from autotune.training import learning
from autotune.training.batch import holds_tokens, main_input, map_tensors
from autotune.training.layers import hugging_face_part
from autotune.training.probe import facts_of
from autotune.training.workload import DTYPES


class Functions:
    def __init__(self, factory: Factory) -> None:
        sys.path += [path for path in factory.import_paths if path not in sys.path]
        self._model, self._batches, loss = pickle.loads(base64.b64decode(factory.pickled))
        self.loss = loss or (lambda model, batch: model(**batch).loss)

    def model(self) -> Any:
        if not isinstance(model := self._model(), torch.nn.Module):
            raise BadInput(f"model: must return a torch.nn.Module, not {type(model).__name__}.")
        return model

    def batches(self, micro_batch: int) -> Iterator[Any]:
        """Without end. One of another size, such as the last of an epoch, is left out."""
        while True:
            given, is_empty = self._batches(micro_batch), True
            for batch in [given] if isinstance(given, Mapping | tuple | torch.Tensor) else given:
                if (tensor := main_input(batch)) is None or len(tensor) == micro_batch:
                    is_empty = False
                    yield batch
                elif is_empty:
                    raise BadInput(
                        f"batches: was asked for {micro_batch} rows, and gave {len(tensor)}. Use its argument as the "
                        "batch size, and return a dict, a tuple or a tensor, or an iterable of them."
                    )
            if is_empty:
                raise BadInput(f"batches: gave no batch of {micro_batch}. Give it more data.")


class FactoryWorkload:
    def __init__(self, trial: Trial, factory: Factory, device: str) -> None:
        self._trial, self._device, self._functions = trial, device, Functions(factory)
        self.loss = self._functions.loss

    def build_model(self, ds_config: Config) -> Any:
        torch.manual_seed(self._trial.seed)
        model = self._functions.model().train()
        if self._trial.purpose == "check":
            learning.switch_off_dropout(model)
        return model

    def batches(self, model: Any, rank: int) -> Iterator[Any]:
        trial, size = self._trial, int(self._trial.knobs["micro_batch"])
        torch.manual_seed(trial.seed * trial.gpus + rank)
        batches = self._functions.batches(size)
        if trial.purpose == "check":  # one sample over and over, so that the loss does not depend on the micro batch
            sample = next(self._functions.batches(1))
            batches = itertools.repeat(map_tensors(lambda t: torch.cat([t] * size) if t.dim() else t, sample))
        dtype = DTYPES[trial.precision]
        for batch in batches:
            yield map_tensors(lambda t: t.to(self._device, dtype if t.is_floating_point() else t.dtype), batch)


def probe_factory(given: Config) -> Config:
    try:
        functions = Functions(Factory(**given))
        tensor = main_input(next(functions.batches(1)))
        try:
            with torch.device("meta"):
                model = functions.model()
        except (RuntimeError, NotImplementedError):  # it needs its values, as when it loads weights
            model = functions.model()
    except BadInput:
        raise
    except Exception as error:
        raise BadInput(f"model: it or batches raised {type(error).__name__}: {error}") from None
    facts = facts_of(model)
    if not facts.trainable_parameters:
        raise BadInput("model: has no parameter that requires a gradient.")
    found = {"batch_length": tensor.shape[1] if tensor is not None and holds_tokens(tensor) else 1}
    if not hugging_face_part(model):
        # A second forward pass would update a batch norm's statistics twice.
        keeps_statistics = any(getattr(module, "track_running_stats", False) for module in model.modules())
        found["can_checkpoint"] = facts.layers > 1 and not keeps_statistics
    return facts.model_copy(update=found).model_dump()
