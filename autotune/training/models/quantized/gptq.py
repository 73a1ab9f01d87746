"""Layers that hold the tensors of a GPTQ or AWQ checkpoint, and compute without those methods' packages.

Each dequantizes its matrix and multiplies by it, as GPTQModel's layers do in training.
"""

import math
import re
from types import SimpleNamespace
from typing import Any

import torch

from autotune.spec.data import Config
from autotune.spec.errors import BadInput
from autotune.training.layers import count_parameters, is_a
from autotune.training.models.quantized import loading

Tensor = torch.Tensor
_WORD = 32  # bits
_BITS = (2, 3, 4, 8)
_CODES_AT_ONCE = 1 << 20  # so that the temporaries stay small beside the matrix
_TOWERS = re.compile("visual|vision|audio")


@torch.library.custom_op("autotune::dequantize", mutates_args=())
def dequantize(
    qweight: Tensor, qzeros: Tensor, scales: Tensor, bits: int, inputs: int, group: int, packs_inputs: bool
) -> Tensor:
    """Gives the matrix, with a row for each input. It is one operation, so that dry runs and the meter count alike."""
    outputs = scales.shape[1]
    matrix = scales.new_empty(inputs, outputs)
    columns = torch.arange(outputs, device=scales.device)
    zeros = _codes(qzeros.T, columns, bits).T
    for rows in torch.arange(inputs, device=scales.device).split(max(1, _CODES_AT_ONCE // outputs)):
        codes = _codes(qweight, rows, bits) if packs_inputs else _codes(qweight[rows].T, columns, bits).T
        matrix[rows] = (codes - zeros[rows // group]) * scales[rows // group]
    return matrix


@dequantize.register_fake
def _(qweight: Tensor, qzeros: Tensor, scales: Tensor, bits: int, inputs: int, group: int, packs: bool) -> Tensor:
    return scales.new_empty(inputs, scales.shape[1])


def _codes(words: Tensor, positions: Tensor, bits: int) -> Tensor:
    """Reads codes from each column of words. One of three bits may go on in the next word."""
    first, shift = positions * bits // _WORD, positions * bits % _WORD
    following = (first + 1).clamp(max=len(words) - 1)
    pairs = words[first].long() & 0xFFFFFFFF | words[following].long() << _WORD
    return (pairs >> shift[:, None] & (2**bits - 1)).to(torch.int16)


class GptqLinear(torch.nn.Linear):
    """A frozen layer whose tensors are buffers. Autograd keeps its dequantized matrix for the backward pass.

    It is a `Linear`, so that PEFT places its adapters on it.
    """

    packs_inputs = True
    qweight: Tensor
    qzeros: Tensor
    scales: Tensor

    def __init__(self, inputs: int, outputs: int, has_bias: bool, bits: int, group: int, dtype: torch.dtype) -> None:
        torch.nn.Module.__init__(self)  # `Linear` would make a weight
        self.in_features, self.out_features = inputs, outputs
        self.bits = bits
        self.group_size = inputs if group == -1 else group
        self.compute_dtype = dtype  # PEFT gives its adapters this
        groups = math.ceil(inputs / self.group_size)
        shape = (self._words(inputs), outputs) if self.packs_inputs else (inputs, self._words(outputs))
        self.register_buffer("qweight", _random_words(*shape))
        self.register_buffer("qzeros", _random_words(groups, self._words(outputs)))
        self.register_buffer("scales", torch.full((groups, outputs), inputs**-0.5 / 2 ** (bits - 1), dtype=dtype))
        if self.packs_inputs:
            self.register_buffer("g_idx", torch.arange(inputs, dtype=torch.int32) // self.group_size)
        self.register_buffer("bias", torch.zeros(outputs, dtype=dtype) if has_bias else None)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The packed weight, from which PEFT reads the layer's device."""
        return self.qweight

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        """Gives the matrix, with a row for each input."""
        layout = (self.bits, self.in_features, self.group_size, self.packs_inputs)
        matrix: Tensor = dequantize(self.qweight, self.qzeros, self.scales, *layout)
        return matrix.to(dtype)

    def forward(self, input: Tensor) -> Tensor:
        product = self._multiply(input)
        return product if self.bias is None else product + self.bias.to(product.dtype)

    def _multiply(self, rows: Tensor) -> Tensor:
        return rows @ self.dequantized(rows.dtype)

    def _words(self, codes: int) -> int:
        return math.ceil(codes * self.bits / _WORD)


class AwqLinear(GptqLinear):
    """AWQ packs along the outputs, and dequantizes the matrix again in the backward pass."""

    packs_inputs = False

    def _multiply(self, rows: Tensor) -> Tensor:
        product: Tensor = _WithoutKeepingTheMatrix.apply(rows, self)
        return product


class _WithoutKeepingTheMatrix(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, layer: GptqLinear) -> Tensor:
        context.layer = layer
        return rows @ layer.dequantized(rows.dtype)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ context.layer.dequantized(gradient.dtype).T, None


def _random_words(rows: int, columns: int) -> Tensor:
    """They are allocated as floats, because a dry run gives real memory to integers, which it takes for positions."""
    return torch.empty(rows, columns, dtype=torch.float32).view(torch.int32).random_(-(2**31), 2**31 - 1)


def quantize(model: Any, settings: Config, dtype: torch.dtype) -> None:
    """Quantizes a model that `without_matrices` built."""
    from transformers.utils.quantization_config import QuantizationMethod

    method = QuantizationMethod(settings["quant_method"])
    bits, group = _checked_sizes(settings)
    is_gptq = method == QuantizationMethod.GPTQ
    layer_class = GptqLinear if is_gptq else AwqLinear
    for name in _gptq_layers(model, settings) if is_gptq else _awq_layers(model, settings):
        plain = model.get_submodule(name)
        inputs, outputs = plain.weight.shape if is_a(plain, "Conv1D") else plain.weight.shape[::-1]
        model.set_submodule(name, layer_class(inputs, outputs, plain.bias is not None, bits, group, dtype))
    loading.fill_the_rest(model, dtype)
    model.is_quantized = True
    model.quantization_method = method
    # transformers' own quantizer cannot be made without the method's package. This is what the Trainer asks of it.
    model.hf_quantizer = SimpleNamespace(
        quantization_config=SimpleNamespace(**settings | {"quant_method": method}),
        is_trainable=True,
        is_qat_trainable=False,
        is_compileable=False,
    )


def _checked_sizes(settings: Config) -> tuple[int, int]:
    bits, group = settings.get("bits", 4), settings.get("group_size", 128)
    if not isinstance(bits, int) or bits not in _BITS:
        raise BadInput(f"quantization_config.bits: {bits!r} must be 2, 3, 4 or 8.")
    if not isinstance(group, int) or (group < 1 and group != -1):
        raise BadInput(f"quantization_config.group_size: {group!r} must be a positive number, or -1 for one group.")
    return bits, group


def _linear_layers(model: torch.nn.Module) -> list[str]:
    return [name for name, module in model.named_modules() if loading.is_linear(module)]


def _gptq_layers(model: Any, settings: Config) -> list[str]:
    """GPTQ quantizes the layers in the language model's blocks, or those of them that its settings name."""
    blocks = settings.get("block_name_to_quantize") or _language_blocks(model)
    endings = tuple(name for names in settings.get("modules_in_block_to_quantize") or [[""]] for name in names)
    exempt = [rule.removeprefix("-:") for rule in settings.get("dynamic") or {} if rule.startswith("-:")]
    return [
        name
        for name in _linear_layers(model)
        if name.startswith(f"{blocks}.") and name.endswith(endings) and not any(re.match(p, name) for p in exempt)
    ]


def _language_blocks(model: torch.nn.Module) -> str:
    sizes = {
        name: count_parameters(module)
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.ModuleList) and not _TOWERS.search(name)
    }
    return max(sizes, key=sizes.__getitem__, default="")


def _awq_layers(model: Any, settings: Config) -> list[str]:
    """AWQ quantizes every layer but the heads and those that its settings name, in part or in full."""
    exempt = [*(settings.get("modules_to_not_convert") or []), *(model._keep_in_fp32_modules or [])]
    last = list(dict(model.named_parameters()))[-1].rpartition(".")[0]
    heads = (model.get_output_embeddings(), model.get_submodule(last))
    return [
        name
        for name in _linear_layers(model)
        if model.get_submodule(name) not in heads and not any(f".{part.strip('.')}." in f".{name}." for part in exempt)
    ]
