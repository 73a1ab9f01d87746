"""Measures a check's gradients. Adam undoes a wrong factor on them, so the losses need not show it."""

import math
from typing import Any

import torch
import torch.distributed as dist
from deepspeed import DeepSpeedEngine

from autotune.spec.data import Config
from autotune.training.compat import deepspeed_api
from autotune.training.hooks import Hooks
from autotune.training.layers import hugging_face_part, shape_of, size_of


class GradientNorms(Hooks):
    """Records for each update of a check the norm of the whole gradient, and that of the head's.

    Both are taken before clipping and without the loss scale. The head has a norm of its own because it is a small
    part of a deep model's, and a fused loss makes its gradient apart from all the others.
    """

    def __init__(self, model: torch.nn.Module, updates: int) -> None:
        """It measures the first `updates`. `model` must still be whole. Its engine may split it."""
        self._updates = updates
        self._head_name, self._head_size = _find_head(model)
        self._engine: DeepSpeedEngine = None
        self._norms: list[float | None] = []
        self._head_norms: list[float | None] = []
        # In the step under way:
        self._is_measured = False
        self._loss_scale: float | None = None
        self._norm_before_step: float | None = None
        self._scaled_head_norm: float | None = None

    def on_attach(self, engine: DeepSpeedEngine) -> None:
        self._engine = engine

    def before_step(self) -> None:
        engine = self._engine
        self._is_measured = engine.is_gradient_accumulation_boundary() and len(self._norms) < self._updates
        if self._is_measured:
            self._loss_scale = deepspeed_api.loss_scale(engine)
            self._norm_before_step = deepspeed_api.norm_that_the_step_will_not_keep(engine)
            self._scaled_head_norm = self._measure_head()

    def after_step(self) -> None:
        if not self._is_measured or not self._engine.was_step_applied():
            return
        norm = head_norm = None
        if self._loss_scale:
            norm = self._norm_before_step
            if norm is None:
                norm = deepspeed_api.norm_of_the_last_step(self._engine, self._loss_scale)
            if self._scaled_head_norm is not None:
                head_norm = self._scaled_head_norm / self._loss_scale
        self._norms.append(_if_finite(norm))
        self._head_norms.append(_if_finite(head_norm))

    def findings(self, has_failed: bool) -> Config:
        return {"gradient_norms": self._norms, "head_gradient_norms": self._head_norms}

    def _measure_head(self) -> float | None:
        engine = self._engine
        head = dict(engine.module.named_parameters(remove_duplicate=False)).get(self._head_name)
        if head is None or not deepspeed_api.can_read_gradients(engine):
            return None
        if getattr(head, "use_muon", False):  # some stages have already put Muon's update in its gradient's place
            return None
        gradient = deepspeed_api.reduced_gradient(head)
        # Tensor parallelism leaves each rank a part, so the squares and the sizes are summed over all ranks.
        square = 0.0 if gradient is None else float(torch.linalg.vector_norm(gradient, dim=-1).double().square().sum())
        sums = torch.tensor([square, size_of(head)], dtype=torch.float64, device=engine.device)
        dist.all_reduce(sums)
        squares, sizes = sums.tolist()
        return math.sqrt(squares * self._head_size / sizes)


def _find_head(model: torch.nn.Module) -> tuple[str, int]:
    """Gives the name and the size of the output layer's weight if that trains, or else of the last matrix that does."""
    pretrained = hugging_face_part(model)
    output_layer: Any = pretrained.get_output_embeddings() if pretrained else None
    matrices = [
        (name, parameter)
        for name, parameter in model.named_parameters()
        if parameter.requires_grad and len(shape_of(parameter)) == 2
    ]
    if not matrices:
        return "", 0
    output_weight = getattr(output_layer, "weight", None)
    name, head = next((matrix for matrix in matrices if matrix[1] is output_weight), matrices[-1])
    return name, size_of(head)


def _if_finite(norm: float | None) -> float | None:
    return norm if norm is not None and math.isfinite(norm) else None
