"""Makes the audio of a speech model's batches."""

import math
from typing import Any

import torch

from autotune.training.models.kinds import arguments_of


def audio_shape(model: Any, seq_len: int) -> tuple[int, ...] | None:
    """Gives the shape of one sample's audio, or None if we do not know the form in which the model takes it.

    Unless the model takes one length only, `seq_len` counts the frames that reach its layers.
    """
    config = model.config
    if model.main_input_name == "input_values" and hasattr(config, "conv_stride"):  # a waveform
        samples = seq_len
        for kernel, stride in reversed(list(zip(config.conv_kernel, config.conv_stride, strict=True))):
            samples = (samples - 1) * stride + kernel
        return (samples,)
    if hasattr(config, "feature_projection_input_dim"):
        return seq_len, config.feature_projection_input_dim
    if has_one_length(model) and hasattr(config, "frequency_stride"):
        return config.max_length, config.num_mel_bins
    if has_one_length(model):
        strides = [module.stride[0] for module in model.modules() if isinstance(module, torch.nn.Conv1d)]
        return config.num_mel_bins, config.max_source_positions * math.prod(strides)
    return None


def has_one_length(model: Any) -> bool:
    """Tells whether all audio is padded to one spectrogram, as for Whisper."""
    config = model.config
    has_length = hasattr(config, "max_source_positions") or hasattr(config, "frequency_stride")
    return has_length and hasattr(config, "num_mel_bins") and "input_ids" not in arguments_of(model)


def keep_every_layer(config: Any) -> None:
    """Speech models skip layers at random. The peak is that of a step which skips none."""
    for key in vars(config):
        if key.endswith("layerdrop"):
            setattr(config, key, 0.0)
