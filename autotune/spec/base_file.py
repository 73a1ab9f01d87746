"""Reading `--base`."""

import itertools
from dataclasses import dataclass, field
from pathlib import Path

from autotune.spec import base_config
from autotune.spec.accelerate_file import deepspeed_config_of, is_accelerate_config
from autotune.spec.base_warnings import findings
from autotune.spec.data import Config
from autotune.spec.deepspeed_keys import LENIENT, REMOVED, RENAMED, nearest_key
from autotune.spec.document import Document
from autotune.spec.errors import BadInput
from autotune.spec.files import read_json_or_yaml

MOST_WARNINGS = 12


@dataclass(frozen=True)
class BaseFile:
    name: str
    config: Config  # normalized, with its "auto" values still in it
    warnings: list[str] = field(default_factory=list)
    source: Document | None = field(default=None, repr=False, compare=False)

    def blamed(self, error: BadInput) -> BadInput:
        """An error of the form "dotted.key: cause", with its place in the file."""
        return _blamed(self.source or Document(self.name, self.config), error)


def read_base(base: str | Config | None) -> BaseFile:
    if base is None:
        return BaseFile("base", base_config.stock_config())
    given = Document("base", base) if isinstance(base, dict) else read_json_or_yaml(Path(base))
    source, warnings = deepspeed_config_of(given) if is_accelerate_config(given.content) else (given, [])
    _check_kind(source)
    source = _placed_by_new_names(source)
    try:
        config = base_config.normalized(source.content)
    except BadInput as error:
        raise _blamed(source, error) from None
    found = findings(source.content, config)
    warnings += [source.about(key, text) for key, text in itertools.islice(found, MOST_WARNINGS)]
    if next(found, None):
        warnings.append(f"{source.name}: has more keys that do nothing. Remove those above to see them.")
    return BaseFile(given.name, config, warnings, source)


def _blamed(source: Document, error: BadInput) -> BadInput:
    return BadInput(f"{source.place(str(error).partition(': ')[0])}: {error}")


def _check_kind(source: Document) -> None:
    """DeepSpeed ignores what it does not know, so any other file would pass for a config with all the defaults."""
    keys, known = [str(key) for key in source.content], [*LENIENT[""], *REMOVED, "bfloat16"]
    if "deepspeed" in keys:
        fix = "Give the DeepSpeed config that this key names"
        raise BadInput(source.about("deepspeed", f"this is a training framework's config. {fix}."))
    if keys and not any(nearest_key(key, known) for key in keys[:100]):
        raise BadInput(
            f"{source.name}: has none of the keys of a DeepSpeed or an Accelerate config, such as zero_optimization. "
            "Check that it is the right file."
        )


def _placed_by_new_names(source: Document) -> Document:
    places = {}
    for key, place in source.places.items():
        for old, new in RENAMED.items():
            if f"{key}.".startswith(f"{old}."):
                places[new + key.removeprefix(old)] = place
    return Document(source.name, source.content, places | source.places)
