"""Settles whether an FP8 checkpoint keeps its format, which the probe cannot, because it does not know the GPU."""

from autotune.spec.errors import BadInput
from autotune.spec.facts import Hardware
from autotune.spec.gpu import FP8_CAPABILITY, GpuSpec
from autotune.spec.task import Modelled


def with_fp8_settled(modelled: Modelled, hardware: Hardware, card: GpuSpec, has_trials: bool) -> Modelled:
    """Gives the account of the weights on this hardware. Refuses trials that would run code from the Hub."""
    if not modelled.keeps_fp8:
        return modelled
    if hardware.device == "cpu" or (hardware.capability or card.capability) < FP8_CAPABILITY:
        weights = f"FP8, dequantized because the device lacks compute capability {FP8_CAPABILITY}"
        return modelled.model_copy(update={"weights": weights, "keeps_fp8": False, "dequantized_from": "fp8"})
    if has_trials:
        raise BadInput(
            "model: on this GPU, transformers trains FP8 weights with a kernel from the Hub, which trials of --model "
            "never load. Tune your own training script, by autotune run -- COMMAND, or add "
            '"dequantize": true to the quantization_config. estimate and plan work as it is.'
        )
    return modelled
