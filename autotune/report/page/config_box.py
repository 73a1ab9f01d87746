"""A DeepSpeed config as a page shows it, ready to be copied."""

import json
import textwrap
from dataclasses import dataclass

from autotune.spec.data import Config
from autotune.spec.deepspeed_keys import ZERO
from autotune.spec.zero_stages import stage_of, unused_keys


@dataclass(frozen=True)
class Entry:
    """An entry is one key of the config with its value, or a bracket around such keys."""

    text: str
    is_unused: bool = False  # by the config's ZeRO stage


@dataclass(frozen=True)
class ConfigBox:
    """A config box shows a file's whole content. Its entries, one under another, are valid JSON."""

    file: str
    entries: list[Entry]
    caption: str


def config_box(file: str, config: Config) -> ConfigBox:
    """Lays a config out so that it can be read at a glance: ZeRO's section first, then a line for each other key."""
    unused = unused_keys(config)
    zero = config.get(ZERO, {})
    others = {key: value for key, value in config.items() if key != ZERO}
    entries = [Entry("{"), Entry(f"  {json.dumps(ZERO)}: {{")]
    for key, text in _with_commas(zero, indent=2).items():
        entries.append(Entry(textwrap.indent(text, "    "), is_unused=key in unused))
    entries.append(Entry("  }," if others else "  }"))
    entries += [Entry(f"  {text}") for text in _with_commas(others, indent=None).values()]
    entries.append(Entry("}"))
    caption = f"ZeRO stage {stage_of(config)} does not use the dimmed keys." if unused else ""
    return ConfigBox(file, entries, caption)


def _with_commas(section: Config, indent: int | None) -> dict[str, str]:
    """Gives the JSON of each key with its value. All but the last end in a comma."""
    texts = {key: f"{json.dumps(key)}: {json.dumps(value, indent=indent)}" for key, value in section.items()}
    for key in list(texts)[:-1]:
        texts[key] += ","
    return texts
