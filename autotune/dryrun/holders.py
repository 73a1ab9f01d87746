"""Names what each allocation is for: first by the code that makes it, then by the object that keeps it."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch

from autotune.dryrun.ledger import Ledger
from autotune.spec.data import Phase
from autotune.training.layers import hugging_face_part, shape_of
from autotune.training.meter import tensors_in

_COMMUNICATING = ("all_gather_dtype", "reduce_scatter", "allreduce", "avg_scatter", "setup_buckets")
_ENGINE_BY_PHASE = {"start_up": "parameters", "forward": "other", "backward": "gradients", "update": "optimizer_state"}
_OURS, _TORCH = str(Path(__file__).parent), str(Path(torch.__file__).parent)
_ENGINE, _MODEL, _PASSING = "engine", "model", "passing"


class Holders:
    def __init__(self, ledger: Ledger) -> None:
        self.phase: Phase = "start_up"
        self._ledger = ledger
        self._origins: dict[CodeType, str] = {}
        self._vocabulary = 0
        self._embedding_shapes: set[tuple[int, ...]] = set()

    def guess(self, shape: Sequence[int]) -> str:
        frame: FrameType | None = sys._getframe(4)
        origin = _PASSING
        while frame and origin == _PASSING:
            code, frame = frame.f_code, frame.f_back
            origin = self._origins.get(code) or self._origins.setdefault(code, _origin(code))
        if origin not in (_ENGINE, _MODEL):
            return origin if origin != _PASSING else "other"
        if origin == _ENGINE or self.phase in ("start_up", "update"):
            return _ENGINE_BY_PHASE.get(self.phase, "other")
        if self.phase == "backward" and tuple(shape) in self._embedding_shapes:
            return "gradients"  # a tied embedding's waits through the whole backward pass
        return "logits" if len(shape) > 1 and shape[-1] == self._vocabulary else "activations"

    def note_if_gradient(self, tensor: torch.Tensor) -> None:
        """Autograd detaches a gradient as it hands it to its parameter."""
        if self.phase == "backward" and type(torch._C._current_autograd_node()).__name__ == "AccumulateGrad":
            entry = self._ledger.find(tensor) if not tensor.is_meta else None
            if entry and entry.holder in ("activations", "logits"):
                entry.holder = "gradients"

    def learn(self, engine: Any) -> None:
        """Once the engine stands, its attributes tell what start-up allocated."""
        model, zero = engine.module, engine.optimizer
        if (pretrained := hugging_face_part(model)) and pretrained.main_input_name == "input_ids":
            self._vocabulary = pretrained.config.get_text_config().vocab_size
            shape = shape_of(pretrained.get_input_embeddings().weight)
            self._embedding_shapes = {shape, shape[::-1]}
        masters = [p for group in engine.basic_optimizer.param_groups for p in group["params"]]
        states = [list(state.values()) for state in engine.basic_optimizer.state.values()]
        self._name("optimizer_state", [masters, states, getattr(zero, "fp32_partitioned_groups_flat", None)])
        self._name("parameters", [[p, getattr(p, "ds_tensor", None)] for p in model.parameters()])
        gradients = ("grad_partitions_flat_buffer", "temp_grad_buffer_for_gpu_offload", "fp32_groups_gradients_flat")
        self._name("gradients", [getattr(zero, name, None) for name in gradients])
        self._name("communication_buffers", [bucket.buffer for bucket in getattr(zero, "ipg_buckets", {}).values()])

    def _name(self, holder: str, tensors: Iterable[Any]) -> None:
        for tensor in tensors_in(list(tensors)):
            if entry := self._ledger.find(tensor):
                entry.holder = holder


def _origin(code: CodeType) -> str:
    path, function = code.co_filename, code.co_name
    if any(word in function for word in _COMMUNICATING):
        return "communication_buffers"
    if path.endswith("partition_parameters.py") or function == "wait_for_parameters":
        return "parameters"
    if function == "_engine_run_backward" or path.endswith("zero/linear.py"):
        return _MODEL
    if path.startswith((_OURS, _TORCH)):
        return _PASSING
    return _ENGINE if "/deepspeed/" in path else _MODEL
