"""What a base config asks for, and dry runs do not model."""

from autotune.spec.data import Config
from autotune.spec.facts import Hardware
from autotune.spec.task import Modelled


def describe_base(base: Config, hardware: Hardware) -> Modelled:
    """Names the settings whose memory the figures lack."""
    return Modelled()
