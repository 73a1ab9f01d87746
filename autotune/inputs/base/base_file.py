"""Reading `--base`."""

import itertools
from dataclasses import dataclass, field
from pathlib import Path

from autotune.inputs.base.accelerate_file import PathRule, deepspeed_config_of, is_accelerate_config
from autotune.inputs.base.base_config import stock_config
from autotune.inputs.base.normalize import normalized
from autotune.inputs.base.warnings import findings
from autotune.inputs.text.document import Document
from autotune.inputs.text.files import read_json_or_yaml
from autotune.spec.data import Config
from autotune.spec.deepspeed_keys import LENIENT, REMOVED, RENAMED, nearest_key
from autotune.spec.errors import BadInput, BadKey

MAX_WARNINGS = 12  # every answer repeats them, and more would bury it
_MAX_KEYS_COMPARED = 100  # looking for near matches is slow, and a file of data may have very many keys


@dataclass(frozen=True)
class BaseFile:
    """The user's base config, with what is needed to point at a line of its file."""

    name: str
    config: Config  # normalized, with its "auto" values still in it
    warnings: list[str] = field(default_factory=list)
    source: Document | None = field(default=None, repr=False, compare=False)

    def blamed(self, error: BadInput) -> BadInput:
        """Gives the error with the file's name before it, and for a `BadKey` with the key's line too."""
        return _blamed(self.source or Document(self.name, self.config), error)


def read_base(base: str | Config | None, may_read: PathRule = lambda _: True) -> BaseFile:
    """Reads a DeepSpeed or an Accelerate config, given by its path or its content. None gives the stock config.

    `may_read` is asked before any file that the config itself names is touched.
    """
    if base is None:
        return BaseFile("base", stock_config())
    given = Document("base", base) if isinstance(base, dict) else read_json_or_yaml(Path(base))
    source = given
    warnings: list[str] = []
    if is_accelerate_config(given.content):
        source, warnings = deepspeed_config_of(given, may_read)
    _check_is_deepspeed_config(source)
    source = _placed_by_new_names(source)
    try:
        config = normalized(source.content)
    except BadInput as error:
        raise _blamed(source, error) from None
    return BaseFile(given.name, config, warnings + _warnings(source, config), source)


def _blamed(source: Document, error: BadInput) -> BadInput:
    place = source.place(error.key) if isinstance(error, BadKey) else source.name
    return BadInput(f"{place}: {error}")


def _warnings(source: Document, config: Config) -> list[str]:
    found = list(itertools.islice(findings(source.content, config), MAX_WARNINGS + 1))
    warnings = [source.about(key, text) for key, text in found[:MAX_WARNINGS]]
    if len(found) > MAX_WARNINGS:
        warnings.append(f"{source.name}: has more keys that do nothing. Remove those above to see them.")
    return warnings


def _check_is_deepspeed_config(source: Document) -> None:
    """DeepSpeed ignores what it does not know, so any other file would pass for a config with all the defaults."""
    keys = [str(key) for key in source.content]
    if "deepspeed" in keys:
        fix = "Give the DeepSpeed config that this key names"
        raise BadInput(source.about("deepspeed", f"this is a training framework's config. {fix}."))
    known = [*LENIENT[""], *REMOVED, "bfloat16"]
    if keys and not any(nearest_key(key, known) for key in keys[:_MAX_KEYS_COMPARED]):
        raise BadInput(
            f"{source.name}: has none of the keys of a DeepSpeed or an Accelerate config, such as zero_optimization. "
            "Check that it is the right file."
        )


def _placed_by_new_names(source: Document) -> Document:
    """Errors use a key's current name, which must lead to the line that has its old one."""
    places = {}
    for key, place in source.places.items():
        for old, new in RENAMED.items():
            if key == old or key.startswith(f"{old}."):
                places[new + key.removeprefix(old)] = place
    return Document(source.name, source.content, places | source.places)
