"""What DeepSpeed cannot do with quantized weights."""

import torch

from autotune.spec import parallel
from autotune.training.layers import hugging_face_part, is_a
from autotune.training.models.quantized.counting import is_packed, quantized_modules

_PRECISIONS = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}


def refusals_of_weights(model: torch.nn.Module) -> dict[str, str]:
    """Gives the reasons against knobs' values, precisions and keys of ZeRO's section, by their names."""
    modules = list(quantized_modules(model))
    if not modules:
        return {}
    refusals = {parallel.TENSOR_PARALLEL: "DeepSpeed cannot split quantized layers"}
    if any("Expert" in type(module).__name__ for module in modules):
        refusals[parallel.EXPERT_PARALLEL] = "DeepSpeed cannot spread quantized experts"
    packed = [tensor for module in modules for tensor in module.parameters(recurse=False) if is_packed(tensor)]
    if any(tensor.element_size() == 1 for tensor in packed):
        refusals["offload_param=nvme"] = "DeepSpeed's buffers for NVMe cannot hold weights of one byte. Use cpu"
    if packed:
        for key in ("zero_quantized_weights", "zero_quantized_nontrainable_weights"):
            refusals[key] = "would quantize the codes of weights that are already quantized"
    storages = {module.weight.quant_storage for module in modules if is_a(module, "Linear4bit")}
    for storage in storages & set(_PRECISIONS):
        if not getattr(hugging_face_part(model), "autotune_storage_follows_precision", False):
            refusals |= _refused_precisions(storage)
    return refusals


def _refused_precisions(storage: torch.dtype) -> dict[str, str]:
    """DeepSpeed casts every floating-point parameter to 16 bits, and with it the codes that it holds."""
    return {
        f"precision={precision}": (
            f"bnb_4bit_quant_storage is {str(storage).removeprefix('torch.')}, so DeepSpeed would destroy the 4-bit "
            f"weights by casting them to {precision}. Train in {_PRECISIONS[storage]}, or store them as uint8"
        )
        for precision in ("bf16", "fp16")
        if precision != _PRECISIONS[storage]
    }
