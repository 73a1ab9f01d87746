"""A prediction's figures for the host, in words."""

from autotune.spec.prediction import Prediction
from autotune.spec.setup import Setup
from autotune.spec.units import format_size


def host_lines(prediction: Prediction, setup: Setup) -> list[str]:
    """Gives what the host needs."""
    host = f"host: {format_size(prediction.host_peak_bytes)} of tensors per node"
    if setup.host_memory_bytes:
        host += f", limit {format_size(setup.host_memory_bytes)}"
    return [host]
