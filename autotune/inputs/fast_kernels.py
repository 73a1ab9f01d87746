"""Which kernels dry runs assume for linear attention and Mamba layers."""

from autotune.spec.capabilities import Capabilities
from autotune.spec.facts import Hardware, ModelFacts
from autotune.spec.task import Modelled


def assumed_kernels(facts: ModelFacts, hardware: Hardware, capabilities: Capabilities) -> tuple[list[str], Modelled]:
    """Gives the packages whose kernels the user would train with, and the words that say so."""
    return [], Modelled()
