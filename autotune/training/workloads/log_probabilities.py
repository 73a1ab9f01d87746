"""The log-probability that a language model gives to each sequence, with or without the logits of a whole batch."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from autotune.training.portable.chunked_loss import has_chunked_loss
from autotune.training.portable.fused_head import LogitTransform, head_output
from autotune.training.portable.wrapping import IGNORED_LABEL, hugging_face_part

Tensor = torch.Tensor
# With its copies in fp32, a tile takes about as much as that of TRL 1.20, which has four times the words in 16 bits.
_TOKENS_IN_A_TILE = 4096
_WORDS_IN_A_TILE = 8192


def log_probabilities(model: Any, forward: Callable[..., Any], inputs: dict[str, Any], targets: Tensor) -> Tensor:
    """Runs `forward`, which is the model's or its engine's, and sums the log-probabilities of each row's targets."""
    if has_chunked_loss(model):
        by_token = _without_logits(hugging_face_part(model), forward, inputs, targets)
    else:
        logits = forward(**inputs).logits.float().flatten(0, 1)
        by_token = -torch.nn.functional.cross_entropy(logits, targets.flatten(), reduction="none")
    return by_token.view(targets.shape).sum(1)


def _without_logits(model: Any, forward: Callable[..., Any], inputs: dict[str, Any], targets: Tensor) -> Tensor:
    head = model.get_output_embeddings()
    step = head.fused_step = _TiledStep(targets.flatten(), LogitTransform.of(model))
    try:
        placeholder: Tensor = forward(**inputs).logits
    finally:
        head.fused_step = None
    # Stage 3 gathers the head for the backward pass only when a gradient reaches its output.
    return step.by_token + 0 * placeholder.sum()


class _TiledStep:
    """Runs in the place of a head that has the chunked loss, and keeps the log-probabilities for its caller."""

    def __init__(self, targets: Tensor, transform: LogitTransform) -> None:
        self._targets = targets
        self._transform = transform

    def run_head(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Computes the log-probabilities, and gives a placeholder for the logits."""
        self.by_token: Tensor = _InTiles.apply(hidden.flatten(0, -2), weight, bias, self._targets, self._transform)
        return (0 * self.by_token.sum()).reshape(1, 1, 1)


class _InTiles(torch.autograd.Function):
    """Gives each target's log-probability. Both passes make the logits anew, a tile at a time."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: LogitTransform
    ) -> Tensor:
        log_sums = rows.new_full((len(rows),), -torch.inf, dtype=torch.float32)
        of_targets = torch.zeros_like(log_sums)
        for tokens, words in _tiles(rows, weight):
            logits = _logits(rows[tokens], weight, bias, words, transform)
            columns, is_here = _columns_of(targets[tokens], words)
            of_targets[tokens] += logits.gather(1, columns).squeeze(1) * is_here
            log_sums[tokens] = torch.logaddexp(log_sums[tokens], logits.logsumexp(1))
            del logits  # before the next tile is made
        ctx.save_for_backward(rows, weight, bias, targets, log_sums)
        ctx.transform = transform
        return (of_targets - log_sums) * (targets != IGNORED_LABEL)

    @staticmethod
    def backward(ctx: Any, factors: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, bias, targets, log_sums = ctx.saved_tensors
        factors = factors * (targets != IGNORED_LABEL)
        by_rows, by_weight, by_bias = (  # summed in fp32, as TRL does
            torch.zeros_like(tensor, dtype=torch.float32) if is_needed else None
            for tensor, is_needed in zip((rows, weight, bias), ctx.needs_input_grad, strict=False)
        )
        for tokens, words in _tiles(rows, weight):
            logits = _logits(rows[tokens], weight, bias, words, ctx.transform)
            slope = ctx.transform.slope(logits)
            columns, is_here = _columns_of(targets[tokens], words)
            # The derivative by the logits is 1 at the target, less the softmax.
            logits.sub_(log_sums[tokens, None]).exp_().neg_().scatter_add_(1, columns, is_here[:, None].float())
            by_output = logits.mul_(factors[tokens, None] * slope).to(rows.dtype)
            del logits, slope
            if by_rows is not None:
                by_rows[tokens].add_(by_output @ weight[words])
            if by_weight is not None:
                by_weight[words].add_(by_output.T @ rows[tokens])
            if by_bias is not None:
                by_bias[words].add_(by_output.sum(0, dtype=torch.float32))
            del by_output
        return by_rows, by_weight, by_bias, None, None  # which autograd casts to their inputs' types


def _tiles(rows: Tensor, weight: Tensor) -> Iterator[tuple[slice, slice]]:
    for token in range(0, len(rows), _TOKENS_IN_A_TILE):
        for word in range(0, len(weight), _WORDS_IN_A_TILE):
            yield slice(token, token + _TOKENS_IN_A_TILE), slice(word, min(word + _WORDS_IN_A_TILE, len(weight)))


def _logits(rows: Tensor, weight: Tensor, bias: Tensor | None, words: slice, transform: LogitTransform) -> Tensor:
    return transform(head_output(rows, weight[words], None if bias is None else bias[words]).float())


def _columns_of(targets: Tensor, words: slice) -> tuple[Tensor, Tensor]:
    """Gives each target's column in a tile, which is any column if it is in another, and whether it is in this one."""
    is_here = (targets >= words.start) & (targets < words.stop)
    return ((targets - words.start) * is_here)[:, None], is_here
