"""Synthetic batches for a Hugging Face model of any kind, and their loss."""

from collections.abc import Callable
from typing import Any

import torch

from autotune.spec.errors import SCRIPT_ROUTE, BadInput
from autotune.spec.images import Images
from autotune.training.layers import hugging_face_part
from autotune.training.models import token_ids
from autotune.training.models.audio import audio_shape
from autotune.training.models.images import Tensors, image_format
from autotune.training.models.kinds import SENTENCE_LABELS, Kind, arguments_of, kind_of
from autotune.training.portable.wrapping import IGNORED_LABEL

_FRAMES_OF_A_LETTER = 4  # in speech, at about 50 frames a second
_PLACEHOLDER_MARKS = ("mm_token_type_ids", "token_type_ids")


class Batches:
    """Makes random batches at the full length, on the CPU. The first dimension of every tensor goes by sample."""

    def __init__(self, model: torch.nn.Module, seq_len: int, images: Images | None = None) -> None:
        """Raises `BadInput` if we cannot train such a model."""
        self._model = hugging_face_part(model)
        self._config = self._model.config
        self._arguments = arguments_of(self._model)
        self._seq_len = seq_len
        self._images = images
        self._kind = kind_of(model)
        name = type(self._model).__name__
        if self._kind is None:
            raise BadInput(f"model: our own loop has no loss for {name}. Instead, {SCRIPT_ROUTE}")
        self._main_input = "input_ids" if "input_ids" in self._arguments else self._model.main_input_name
        if self._main_input not in ("input_ids", "pixel_values") and not audio_shape(self._model, seq_len):
            raise BadInput(f"model: our own loop cannot make the {self._main_input} of {name}. Instead, {SCRIPT_ROUTE}")

    @property
    def main_input(self) -> str:
        """The name of the argument that every sample has."""
        return self._main_input

    def make(self, rows: int, generator: torch.Generator) -> Tensors:
        """Gives the model's arguments for `rows` samples."""
        inputs = self._inputs(rows, generator)
        return inputs | self._labels(inputs, rows, generator)

    def loss(self, forward: Callable[..., Any], batch: Tensors, by_sample: bool = False) -> torch.Tensor:
        """Runs the model. With `by_sample`, no sample's loss depends on the others in its batch."""
        if self._kind is Kind.BARE:
            return _loss_without_head(forward(**batch))
        if self._kind is not Kind.PAIRED:
            return forward(**batch).loss
        if not by_sample:
            return forward(**batch, return_loss=True).loss
        output = forward(**batch)
        return (output.text_embeds - output.image_embeds).float().square().sum(-1).mean()

    # Inputs

    def _inputs(self, rows: int, generator: torch.Generator) -> Tensors:
        if self._main_input == "pixel_values":
            return self._whole_images(rows, generator)
        if self._main_input != "input_ids":
            shape = audio_shape(self._model, self._seq_len) or ()
            return {self._main_input: torch.randn(rows, *shape, generator=generator)}
        inputs = {"input_ids": self._text(rows, generator)}
        if self._kind is Kind.PAIRED:
            return inputs | self._whole_images(rows, generator)
        # A plan tries other lengths than the job's, and a sample that is too short for its images has none.
        if self._images and self._images.length < self._seq_len:
            return inputs | self._images_in_text(inputs["input_ids"], self._images, generator)
        return inputs

    def _tokens(self, rows: int, length: int, generator: torch.Generator, avoided: set[int]) -> torch.Tensor:
        vocabulary = token_ids.vocabulary_of(self._config) or 1
        tokens = torch.randint(vocabulary, (rows, length), generator=generator)
        plain = next((token for token in range(vocabulary) if token not in avoided), 0)
        for token in avoided:
            tokens.masked_fill_(tokens == token, plain)
        return tokens

    def _text(self, rows: int, generator: torch.Generator) -> torch.Tensor:
        if self._kind in (Kind.CAUSAL, Kind.SEQ2SEQ):
            return self._tokens(rows, self._seq_len, generator, token_ids.media_tokens(self._config))
        tokens = self._tokens(rows, self._seq_len, generator, token_ids.special_tokens(self._config))
        last = getattr(self._config.get_text_config(), "eos_token_id", None)
        if isinstance(last, int):  # some models pool the hidden state of this token
            tokens[:, -1] = last
        return tokens

    def _whole_images(self, rows: int, generator: torch.Generator) -> Tensors:
        form = image_format(self._model)
        size = (self._images.width, self._images.height) if self._images else form.own_size
        return form.tensors(rows, 1, size, generator)

    def _images_in_text(self, tokens: torch.Tensor, images: Images, generator: torch.Generator) -> Tensors:
        """Writes the placeholders into the start of each row, and gives the arguments that go with them."""
        rows, placeholder = len(tokens), token_ids.image_token_of(self._config)
        opening = getattr(self._config, "vision_start_token_id", None)
        for start in range(0, images.length, images.tokens + 1):
            tokens[:, start + 1 : start + 1 + images.tokens] = placeholder
            if opening is not None:
                tokens[:, start] = opening
        inputs = image_format(self._model).tensors(rows, images.count, (images.width, images.height), generator)
        marks = next((name for name in _PLACEHOLDER_MARKS if name in self._arguments), None)
        if marks:
            inputs[marks] = (tokens == placeholder).long()
        if "cross_attention_mask" in self._arguments:
            inputs["cross_attention_mask"] = inputs["aspect_ratio_mask"][:, None].repeat(1, self._seq_len, 1, 1)
        return inputs

    # Labels

    def _labels(self, inputs: Tensors, rows: int, generator: torch.Generator) -> Tensors:
        def classes(count: int, *shape: int) -> torch.Tensor:
            return torch.randint(count, (rows, *shape), generator=generator)

        match self._kind:
            case Kind.CAUSAL | Kind.SEQ2SEQ:
                return {"labels": self._next_tokens(inputs, rows, generator)}
            case Kind.MASKED:  # the logits of all positions are computed, however few are masked
                sentences = {name: classes(2) for name in SENTENCE_LABELS if name in self._arguments}
                return {"labels": inputs["input_ids"]} | sentences
            case Kind.CLASSIFIER if self._has_scores():
                return {"labels": torch.rand(rows, self._config.num_labels, generator=generator).squeeze(1)}
            case Kind.CLASSIFIER:
                return {"labels": classes(self._config.num_labels)}
            case Kind.TOKEN_CLASSIFIER:
                return {"labels": classes(self._config.num_labels, self._seq_len)}
            case Kind.QUESTION_ANSWERING:
                return {"start_positions": classes(self._seq_len), "end_positions": classes(self._seq_len)}
            case Kind.CTC:
                letters = max(1, self._seq_len // _FRAMES_OF_A_LETTER)
                return {"labels": self._tokens(rows, letters, generator, token_ids.special_tokens(self._config))}
            case Kind.BARE if "decoder_input_ids" in self._arguments:
                return {"decoder_input_ids": self._next_tokens(inputs, rows, generator)}
        return {}

    def _next_tokens(self, inputs: Tensors, rows: int, generator: torch.Generator) -> torch.Tensor:
        if "input_ids" not in inputs:
            return self._tokens(rows, self._seq_len, generator, set())
        tokens = inputs["input_ids"]
        if "pixel_values" not in inputs:
            return tokens
        return tokens.masked_fill(tokens == token_ids.image_token_of(self._config), IGNORED_LABEL)

    def _has_scores(self) -> bool:
        """A reward model has one score, and some classifiers have one for each class."""
        return self._config.num_labels == 1 or self._config.problem_type in ("regression", "multi_label_classification")


def _loss_without_head(output: Any) -> torch.Tensor:
    """Pulls each sample's mean hidden state towards a fixed one. A contrastive loss takes as little memory."""
    hidden = output.last_hidden_state
    pooled = hidden.flatten(1, -2).mean(1).float()
    target = torch.linspace(-1, 1, pooled.shape[-1], device=pooled.device)
    return (pooled - target).square().mean()
