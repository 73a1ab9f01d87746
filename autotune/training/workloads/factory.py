"""A workload from the user's own Python functions."""

import base64
import itertools
import pickle
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from deepspeed import DeepSpeedEngine

from autotune.spec.data import Config
from autotune.spec.errors import BadInput
from autotune.spec.trial import Trial
from autotune.spec.units import counted
from autotune.spec.workload import Factory
from autotune.training.batch import main_input, map_tensors
from autotune.training.devices.device import Device
from autotune.training.workloads.loop import LoopWorkload


class Functions:
    """The user's three functions, unpickled, with checks on what they return."""

    def __init__(self, factory: Factory) -> None:
        sys.path += [path for path in factory.import_paths if path not in sys.path]
        self._model, self._batches, self._loss = pickle.loads(base64.b64decode(factory.pickled))

    def model(self) -> torch.nn.Module:
        """Builds the model."""
        model = self._model()
        if not isinstance(model, torch.nn.Module):
            raise BadInput(f"model: must return a torch.nn.Module, not {type(model).__name__}.")
        return model

    def batches(self, micro_batch: int) -> Iterator[Any]:
        """Gives batches without end. One of another size, such as the last of an epoch, is left out."""
        while True:
            has_given_one = False
            for batch in self._epoch(micro_batch):
                tensor = main_input(batch)
                if tensor is None or len(tensor) == micro_batch:
                    has_given_one = True
                    yield batch
                elif not has_given_one:
                    raise BadInput(
                        f"batches: was asked for {counted(micro_batch, 'row')}, and gave {len(tensor)}. "
                        "Use its argument as the "
                        "batch size, and return a dict, a tuple or a tensor, or an iterable of them."
                    )
            if not has_given_one:
                raise BadInput(f"batches: gave no batch of {micro_batch}. Give it more data.")

    def loss(self, model: torch.nn.Module, batch: Any) -> torch.Tensor:
        """Gives the user's loss, or else the one that the model computes itself."""
        if self._loss:
            return self._loss(model, batch)
        return model(**batch).loss

    def _epoch(self, micro_batch: int) -> Iterable[Any]:
        given = self._batches(micro_batch)
        is_one_batch = isinstance(given, Mapping | tuple | torch.Tensor)
        return [given] if is_one_batch else given


class FactoryWorkload(LoopWorkload):
    """Trains the model that the user's functions make, on their batches."""

    def __init__(self, trial: Trial, factory: Factory, device: Device) -> None:
        super().__init__(trial, device)
        self._functions = Functions(factory)

    def build_model(self, ds_config: Config) -> torch.nn.Module:
        torch.manual_seed(self._trial.seed)
        return self._functions.model().train()

    def batches(self, model: torch.nn.Module, seed: int) -> Iterator[Any]:
        torch.manual_seed(seed)
        for batch in self._functions.batches(self._trial.micro_batch):
            yield map_tensors(self._to_device, batch)

    def check_batch(self, model: torch.nn.Module, sample: int) -> Any:
        torch.manual_seed(self._trial.check_seed(sample))
        row = next(itertools.islice(self._functions.batches(1), sample, None))  # a loader need not heed the seed
        return map_tensors(self._to_device, map_tensors(self._fill_micro_batch, row))

    def loss(self, engine: DeepSpeedEngine, batch: Any) -> torch.Tensor:
        return self._functions.loss(engine, batch)

    def _fill_micro_batch(self, tensor: torch.Tensor) -> torch.Tensor:
        return torch.cat([tensor] * self._trial.micro_batch) if tensor.dim() else tensor

    def _to_device(self, tensor: torch.Tensor) -> torch.Tensor:
        dtype = self._dtype if tensor.is_floating_point() else tensor.dtype
        return tensor.to(self._device.name, dtype)
