"""Reading `--base`."""

from dataclasses import dataclass, field
from pathlib import Path

from autotune.spec import base_config
from autotune.spec.data import Config
from autotune.spec.errors import BadInput
from autotune.spec.files import read_json


@dataclass(frozen=True)
class BaseFile:
    name: str
    config: Config  # normalized, with its "auto" values still in it
    warnings: list[str] = field(default_factory=list)

    def blamed(self, error: BadInput) -> BadInput:
        """An error of the form "dotted.key: cause", with its place in the file."""
        return BadInput(f"{self.name}: {error}")


def read_base(base: str | Config | None) -> BaseFile:
    if base is None:
        return BaseFile("base", base_config.stock_config())
    name = "base" if isinstance(base, dict) else base
    content = base if isinstance(base, dict) else read_json(Path(base))
    try:
        return BaseFile(name, base_config.normalized(content))
    except BadInput as error:
        raise BadInput(f"{name}: {error}") from None
