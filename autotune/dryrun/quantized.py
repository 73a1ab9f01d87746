"""Stands in for the kernels of quantized layers."""

from autotune.dryrun.device import DryDevice


def replace_quantized_kernels(device: DryDevice) -> None:
    """Makes quantized layers allocate what they would on this device. It imports nothing that a script may import."""
