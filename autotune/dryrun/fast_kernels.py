"""Stands in for the kernels of linear attention and Mamba layers."""

from autotune.dryrun.device import DryDevice


def replace_fast_kernels(packages: list[str], device: DryDevice) -> None:
    """Makes those layers run as they would with these packages. It imports nothing that a script may import."""
