"""Builds a model as `from_pretrained` loads a quantized one: whole on every rank, and one matrix at a time."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator

from autotune.training.layers import is_a


def without_zero_init() -> contextlib.AbstractContextManager[None]:
    """Keeps stage 3 from sharding a model as it is built, as transformers does for any `quantization_config`."""
    from transformers.modeling_utils import set_quantized_state

    return set_quantized_state()


def loading_device() -> torch.device:
    """Gives the rank's own device, unless the model is to have no weights."""
    default = torch.get_default_device()
    return default if default.type == "meta" else torch.device(get_accelerator().current_device_name())


def without_matrices(model_class: Any, config: Any, **options: Any) -> Any:
    """Builds a model whose matrices, which may yet be quantized, are on the meta device. The rest has its values."""
    hook: Any = _defer  # torch's annotation lacks the result, which replaces the parameter
    with without_zero_init(), torch.nn.modules.module.register_module_parameter_registration_hook(hook):
        return model_class._from_config(config, **options)


def _defer(module: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> torch.nn.Parameter | None:
    is_matrix = is_linear(module) and name == "weight"
    is_tied = name in module._parameters  # tying assigns it a second time
    if is_tied or not (is_matrix or is_fused_experts(module, parameter)):
        return None
    return torch.nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)


def is_linear(module: torch.nn.Module) -> bool:
    """Tells whether a module is a linear layer. GPT-2 has a class of its own for those."""
    return isinstance(module, torch.nn.Linear) or is_a(module, "Conv1D")


def is_fused_experts(module: torch.nn.Module, parameter: torch.Tensor) -> bool:
    """Tells whether a parameter is a stack of matrices, one for each expert."""
    return len(getattr(parameter, "ds_shape", parameter.shape)) == 3 and "Expert" in type(module).__name__


def random_matrix(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Gives weights that keep the size of what passes through them."""
    return torch.empty(shape, dtype=dtype).normal_(std=shape[-1] ** -0.5)


def fill_the_rest(model: torch.nn.Module, dtype: torch.dtype) -> None:
    """Gives values to the parameters that are still on the meta device, and keeps tied ones tied."""
    if torch.get_default_device().type == "meta":
        return
    filled: dict[torch.Tensor, torch.nn.Parameter] = {}
    for module, name, parameter in _without_values(model):
        if parameter not in filled:
            shape = tuple(parameter.shape)
            values = random_matrix(shape, dtype) if len(shape) > 1 else torch.zeros(shape, dtype=dtype)
            filled[parameter] = torch.nn.Parameter(values, parameter.requires_grad)
        setattr(module, name, filled[parameter])


def _without_values(model: torch.nn.Module) -> Iterator[tuple[torch.nn.Module, str, torch.nn.Parameter]]:
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter.is_meta:
                yield module, name, parameter


def replace_layers(model: Any, quantizer: Any) -> None:
    """Has one of transformers' quantizers put its layers into the model, without weights."""
    with torch.device("meta"):
        quantizer.preprocess_model(model, device_map=None, keep_in_fp32_modules=model._keep_in_fp32_modules)


def finish(model: Any, quantizer: Any) -> None:
    """Marks the model as `from_pretrained` does, for PEFT and the Trainer."""
    model.hf_quantizer = quantizer
    quantizer.postprocess_model(model)
