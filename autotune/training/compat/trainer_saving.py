"""What differs by the version of transformers in how the Trainer saves a model."""

import contextlib
import importlib.util
import sys
from pathlib import Path
from typing import Any

import torch

_GATHERING_ADAPTERS = "_zero3_consolidated_16bit_state_dict(exclude_frozen_parameters=True)"


def trainer_gathers_adapters_alone() -> bool:
    """Tells whether the Trainer leaves frozen weights sharded when it saves a PEFT model under stage 3.

    Its source is read, because importing it takes seconds.
    """
    found = importlib.util.find_spec("transformers.trainer")
    return bool(found and found.origin and _GATHERING_ADAPTERS in Path(found.origin).read_text(encoding="utf-8"))


def load_the_files_layouts() -> None:
    """Has transformers build its table of every model's layout, which is slow, and which it then keeps."""
    with contextlib.suppress(ImportError):
        from transformers.conversion_mapping import get_checkpoint_conversion_mapping

        get_checkpoint_conversion_mapping("llama")


def in_the_files_layout(model: Any, weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Gives the tensors that `save_pretrained` writes. From version 5 it takes fused weights apart, into copies.

    Like that function, it empties `weights` if there is nothing to convert.
    """
    revert = getattr(sys.modules["transformers.modeling_utils"], "revert_weight_conversion", None)
    if revert:
        weights = revert(model, weights)
    return {name: weights.pop(name).contiguous() for name in list(weights)}
