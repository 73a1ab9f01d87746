"""Scales the memory of a miniature up to that of the model which it stands for.

A miniature has a fraction of the layers and of the vocabulary. What the whole model has more of counts that many
times, and what it has only once, such as one layer's temporaries, counts once.
"""

import bisect
import itertools
import math
from typing import Any

from autotune.dryrun.ledger import Entry, Ledger, held_over_time
from autotune.spec.data import Phase
from autotune.spec.dry_run import Miniature, ScaledMemory
from autotune.training.devices.meter import tensors_in
from autotune.training.layers import hugging_face_part, layers_of, size_of

_ITEM_SIZES = (2, 4)  # of weights and gradients


class Scaler:
    """Watches a miniature's layers, and afterwards weighs each of its allocations."""

    def __init__(self, miniature: Miniature, ledger: Ledger, entered: list[tuple[int, Phase]], stage: int) -> None:
        """`entered` gets the ledger's time at the start of each phase, as the dry run goes on."""
        self._miniature = miniature
        self._ledger = ledger
        self._entered = entered
        self._stage = stage
        self._is_built_in_shards = stage == 3
        self._embedding_sizes: set[int] = set()
        self._in_layers: set[int] = set()  # the times of what a layer's forward pass allocated
        self._layer_began = 0

    def watch(self, model: Any) -> None:
        """Begins to note which allocations are those of the layers."""
        pretrained = hugging_face_part(model)
        if getattr(pretrained, "is_quantized", False) or getattr(pretrained.config, "quantization_config", None):
            self._is_built_in_shards = False  # transformers loads it whole, and only the engine shards it
        embedding = pretrained.get_input_embeddings().weight
        self._embedding_sizes = {size_of(embedding) * item_size for item_size in _ITEM_SIZES}
        for layer in layers_of(model):
            layer.register_forward_pre_hook(self._begin_layer)
            layer.register_forward_hook(self._end_layer)

    def _begin_layer(self, _: object, args: tuple[Any, ...]) -> None:
        self._layer_began = len(self._ledger.on_device)
        self._in_layers |= self._time_of_first(args)

    def _end_layer(self, _: object, __: object, output: Any) -> None:
        """A layer's hidden state counts for the layer that takes it in, so that each has one."""
        self._in_layers.update(range(self._layer_began, len(self._ledger.on_device)))
        self._in_layers -= self._time_of_first(output)

    def _time_of_first(self, tensors: Any) -> set[int]:
        entries = map(self._ledger.find, itertools.islice(tensors_in(tensors), 1))
        return {entry.born for entry in entries if entry and entry.on_device}

    def scaled(self) -> ScaledMemory:
        """Gives the peaks that the whole model should have."""
        entries = self._ledger.on_device
        phases: list[Phase] = ["start_up", *(phase for _, phase in self._entered)]
        starts = [0, *(time for time, _ in self._entered), len(entries)]
        sizes = []
        for entry in entries:
            position = bisect.bisect_right(starts, entry.born) - 1
            phases_outlived = math.inf if entry.died is None else bisect.bisect_left(starts, entry.died) - 1 - position
            sizes.append(int(entry.size * self._weight(entry, phases[position], phases_outlived)))

        held = held_over_time(entries, sizes)
        peaks: dict[Phase, int] = {}
        for phase, start, after in zip(phases, starts, starts[1:], strict=False):
            peaks[phase] = max(peaks.get(phase, 0), int(held[start:after].max(initial=0)))
        made_of = self._ledger.held_at(int(held.argmax()), sizes)
        return ScaledMemory(phase_peak_bytes=peaks, made_of=made_of)

    def _weight(self, entry: Entry, phase: Phase, phases_outlived: float) -> float:
        """Gives how many times an allocation counts. It was made in `phase`.

        What outlives its phase has piled up from layer to layer. What does not, the next layer uses again.
        """
        miniature, category = self._miniature, entry.category
        if category == "logits" or entry.size in self._embedding_sizes:  # these grow with the vocabulary
            return miniature.scale
        if phase == "save":  # which gathers a module at a time, and keeps only the persistent parameters
            return miniature.scale if phases_outlived else 1
        if category == "other":
            return 1
        if category == "communication_buffers":
            return miniature.prefetch_scale if entry.gathers_parameters else miniature.bucket_scale
        if phase == "start_up":  # stage 3 makes each weight whole for a moment
            return miniature.scale if phases_outlived or not self._is_built_in_shards else 1
        if phase == "update":  # which works on whole shards
            return miniature.scale
        if category == "activations":  # a mask is kept too, but all layers share it
            is_kept = phase != "backward" and phases_outlived and entry.born in self._in_layers
            return miniature.scale if is_kept else 1
        if category == "gradients":  # before stage 2 they pile up, even if the backward pass ends by reducing them
            return miniature.scale if phases_outlived or self._stage < 2 else 1
        return self._weight_of_gathered(phase, phases_outlived)

    def _weight_of_gathered(self, phase: Phase, phases_outlived: float) -> float:
        """A gathered parameter persists, is kept for the backward pass, or was only fetched ahead."""
        passes_left = 2 if phase == "forward" else 1
        if phases_outlived >= passes_left:
            return self._miniature.scale
        return self._miniature.reuse_scale if phases_outlived else self._miniature.prefetch_scale
