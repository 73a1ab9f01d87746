"""Brings a script's batch to another length, so that it costs what the longest row would."""

import copy
from collections.abc import Mapping, MutableMapping
from typing import Any, NamedTuple

import torch

from autotune.training.batch import map_tensors
from autotune.training.layers import hugging_face_part
from autotune.training.models import token_ids
from autotune.training.portable.wrapping import IGNORED_LABEL

# Arguments that describe the rows as they are. Without them, a model works them out again, or does all of its work.
_OF_ONE_LENGTH = ("logits_to_keep", "cu_seq_lens_", "max_length_")
_TOKENS = "input_ids"
_PROMPT = "prompt_"  # in pairs, each answer's tokens may stand apart from those of its prompt


def media_tokens(model: torch.nn.Module) -> list[int]:
    """Gives the tokens that stand for a part of an image or a sound, whose number must stay as it is."""
    pretrained = hugging_face_part(model)
    return sorted(token_ids.media_tokens(pretrained.config)) if pretrained else []


def stretched(
    batch: Mapping[str, Any], seq_len: int, media: list[int], first_position: int = 0, samples_per_row: int = 1
) -> dict[str, Any]:
    """Gives a batch that has `input_ids` with rows of `seq_len`. A slice of longer rows starts at a later position."""
    input_ids = batch[_TOKENS]
    sources = _sources(batch, seq_len, media)
    rows = torch.arange(len(input_ids), device=input_ids.device)[:, None]

    def stretch(tensor: torch.Tensor) -> torch.Tensor:
        has_a_value_per_token = tensor.shape[:2] == input_ids.shape
        return tensor[rows, sources] if has_a_value_per_token else tensor

    longer = map_tensors(stretch, {name: value for name, value in batch.items() if not name.startswith(_OF_ONE_LENGTH)})
    if batch.get("logits_to_keep") is not None and batch.get("labels") is not None:
        longer["labels"] = longer[_TOKENS]  # they were cut to the logits that were kept, and a row may need all
    if batch.get("position_ids") is not None:  # which has three planes in some models of images
        positions = first_position + torch.arange(seq_len, device=input_ids.device) % (seq_len // samples_per_row)
        longer["position_ids"] = positions.expand(*batch["position_ids"].shape[:-1], -1)
    return dict(longer)


class Lengths(NamedTuple):
    """How a loaded batch is changed. Rows outside the two bounds are brought to the nearer one."""

    least: int
    most: float
    samples_per_row: int = 1

    def of(self, length: int, taken: int = 0) -> int:
        """Gives the new length of a row, beside which `taken` tokens come from elsewhere."""
        return int(max(1, min(max(length + taken, self.least), self.most) - taken))


def stretched_as_loaded(batch: Any, lengths: Lengths, media: list[int]) -> Any:
    """Changes the length of a batch as a data loader gives it, and keeps its class."""
    if isinstance(batch, list | tuple):
        return _stretched_without_names(batch, lengths)
    if not isinstance(batch, MutableMapping):
        return batch
    changed = copy.copy(batch)
    for prefix in _prefixes_of_rows(batch):
        # An answer that has labels has its prompt in it.
        follows_the_prompt = prefix and f"{prefix}labels" not in batch and _has_rows(batch, _PROMPT + _TOKENS)
        length = batch[prefix + _TOKENS].shape[1]
        wanted = lengths.of(length, batch[_PROMPT + _TOKENS].shape[1] if follows_the_prompt else 0)
        if wanted == length:
            continue
        own = {name.removeprefix(prefix): changed.pop(name) for name in list(changed) if name.startswith(prefix)}
        longer = stretched(own, wanted, media, samples_per_row=lengths.samples_per_row)
        changed.update({prefix + name: value for name, value in longer.items()})
    return changed


def _stretched_without_names(batch: list[Any] | tuple[Any, ...], lengths: Lengths) -> Any:
    """Takes each table of integers for tokens, and whatever has its shape for their masks."""
    tensors = [part for part in batch if isinstance(part, torch.Tensor)]
    shapes = {tensor.shape for tensor in tensors if tensor.dim() > 1 and not tensor.is_floating_point()}

    def stretch(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.shape not in shapes:
            return tensor
        length = tensor.shape[-1]
        return tensor[..., torch.arange(lengths.of(length), device=tensor.device) % length]

    return map_tensors(stretch, batch)


def _has_rows(batch: Mapping[str, Any], name: str) -> bool:
    return isinstance(batch.get(name), torch.Tensor) and batch[name].dim() == 2


def _prefixes_of_rows(batch: Mapping[str, Any]) -> list[str]:
    """Gives "" for plain `input_ids`, and else such as "chosen_" and "rejected_"."""
    if _has_rows(batch, _TOKENS):
        return [""]
    names = [name for name in batch if str(name).endswith(_TOKENS) and _has_rows(batch, name)]
    return [name.removesuffix(_TOKENS) for name in names if not name.startswith(_PROMPT)]


def _sources(batch: Mapping[str, Any], seq_len: int, media: list[int]) -> torch.Tensor:
    """Gives, for each place of the new rows, the place that it copies. A row keeps its tokens, and repeats some."""
    input_ids = batch[_TOKENS]
    length = input_ids.shape[1]
    sources = []
    for is_repeated in _to_repeat(batch, media):
        places = is_repeated.nonzero().flatten().tolist() or [length - 1]
        added = [places[number % len(places)] for number in range(seq_len - length)]
        sources.append([*range(min(length, seq_len)), *added])
    return torch.tensor(sources, device=input_ids.device)


def _to_repeat(batch: Mapping[str, Any], media: list[int]) -> torch.Tensor:
    """Marks the text that is trained on, because some losses cost nothing for the rest."""
    input_ids = batch[_TOKENS]
    is_text = torch.ones_like(input_ids, dtype=torch.bool)
    for token in media:
        is_text &= input_ids != token
    for name, unwanted in (("attention_mask", 0), ("completion_mask", 0), ("labels", IGNORED_LABEL)):
        if getattr(batch.get(name), "shape", None) == input_ids.shape:
            narrower = is_text & (batch[name] != unwanted)
            is_text = torch.where(narrower.any(dim=1, keepdim=True), narrower, is_text)
    return is_text
