"""Names what each allocation is for: first by the code that makes it, then by the object that keeps it."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from types import CodeType
from typing import Any

import torch

from autotune.dryrun.ledger import Ledger
from autotune.spec.data import Phase
from autotune.training.devices.meter import tensors_in
from autotune.training.layers import hugging_face_part, shape_of
from autotune.training.models.parts import logits_of_a_token, token_embedding

# A function's origin is a category, or else one of these.
_ENGINE = "engine"  # the phase tells the category
_MODEL = "model"  # the phase and the shape tell it
_CALLER = "caller"  # torch and the dry device allocate on behalf of whoever called them

_CALLERS_FOLDERS = (str(Path(__file__).parent), str(Path(torch.__file__).parent))
# Parts of the names of DeepSpeed's functions, and of our stand-ins for them, that allocate for collectives.
_COMMUNICATING = ("all_gather_dtype", "reduce_scatter", "allreduce", "avg_scatter", "setup_buckets")
_STAND_INS_THAT_COPY_PARAMETERS = ("wait_for_parameters", "shards_on_device")
# Stage 3 has a linear layer of its own, and tensor and expert parallelism put theirs into the model.
_DEEPSPEEDS_LAYERS = ("/zero/linear.py", "/deepspeed/module_inject/", "/deepspeed/moe/", "/deepspeed/ops/triton_ops/")
_ENGINE_BY_PHASE = {"start_up": "parameters", "forward": "other", "backward": "gradients", "update": "optimizer_state"}
# Attributes of ZeRO's optimizers. Each stage has only some of them.
_GRADIENT_BUFFERS = ("grad_partitions_flat_buffer", "temp_grad_buffer_for_gpu_offload", "fp32_groups_gradients_flat")
_BUCKET_OF_OLDER_VERSIONS = "_DeepSpeedZeroOptimizer_Stage3__ipg_bucket_flat_buffer"


class Categories:
    """Gives each entry of a ledger its category, such as activations or gradients."""

    def __init__(self, ledger: Ledger) -> None:
        self.phase: Phase = "start_up"
        self._ledger = ledger
        self._origins: dict[CodeType, str] = {}
        self._vocabulary = 0
        self._embedding_shapes: set[tuple[int, ...]] = set()

    def guess(self, shape: Sequence[int]) -> str:
        """Gives the category of a tensor that is being allocated now."""
        origin = self._nearest_origin()
        if origin not in (_ENGINE, _MODEL):
            return origin
        if origin == _ENGINE or self.phase in ("start_up", "update"):
            return _ENGINE_BY_PHASE.get(self.phase, "other")
        if self.phase == "backward" and tuple(shape) in self._embedding_shapes:
            return "gradients"  # a tied embedding's gradient waits through the whole backward pass
        if len(shape) > 1 and shape[-1] == self._vocabulary:
            return "logits"
        return "activations"

    def note_if_gradient(self, detached: torch.Tensor) -> None:
        """Corrects a guess, because autograd detaches a gradient as it hands it to its parameter."""
        if self.phase != "backward" or detached.is_meta:
            return
        if type(torch._C._current_autograd_node()).__name__ != "AccumulateGrad":
            return
        entry = self._ledger.find(detached)
        if entry and entry.category in ("activations", "logits"):
            entry.category = "gradients"

    def learn(self, engine: Any) -> None:
        """Reads from a started engine what start-up allocated, and from its model what logits look like."""
        model = engine.module
        pretrained = hugging_face_part(model)
        if pretrained:
            self._vocabulary = logits_of_a_token(pretrained) or 0
        embedding: Any = token_embedding(pretrained) if pretrained else None
        if embedding is not None:
            shape = shape_of(embedding.weight)
            self._embedding_shapes = {shape, shape[::-1]}
        zero = engine.optimizer
        masters = [group["params"] for group in engine.basic_optimizer.param_groups]
        states = [list(state.values()) for state in engine.basic_optimizer.state.values()]
        self._assign("optimizer_state", [masters, states, getattr(zero, "fp32_partitioned_groups_flat", None)])
        self._assign("parameters", [[p, getattr(p, "ds_tensor", None)] for p in model.parameters()])
        self._assign("gradients", [getattr(zero, name, None) for name in _GRADIENT_BUFFERS])
        self._assign("communication_buffers", [bucket.buffer for bucket in getattr(zero, "ipg_buckets", {}).values()])
        self._assign("communication_buffers", [getattr(zero, _BUCKET_OF_OLDER_VERSIONS, None)])

    def _nearest_origin(self) -> str:
        """Walks up the stack, past the dry device's own frames and torch's, to the code that wants the memory."""
        frame = inspect.currentframe()
        while frame:
            code = frame.f_code
            origin = self._origins.get(code)
            if origin is None:
                origin = self._origins[code] = _origin_of(code)
            if origin != _CALLER:
                return origin
            frame = frame.f_back
        return "other"

    def _assign(self, category: str, nested_tensors: list[Any]) -> None:
        for tensor in tensors_in(nested_tensors):
            entry = self._ledger.find(tensor)
            if entry:
                entry.category = category


def _origin_of(code: CodeType) -> str:
    path = code.co_filename
    function = code.co_name
    if any(word in function for word in _COMMUNICATING):
        return "communication_buffers"
    if path.endswith("partition_parameters.py") or function in _STAND_INS_THAT_COPY_PARAMETERS:
        return "parameters"
    # Autograd's engine runs the model's backward pass.
    if function == "_engine_run_backward" or any(part in path for part in _DEEPSPEEDS_LAYERS):
        return _MODEL
    if path.startswith(_CALLERS_FOLDERS):
        return _CALLER
    if "/deepspeed/" in path:
        return _ENGINE
    return _MODEL
