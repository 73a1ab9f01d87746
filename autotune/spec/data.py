"""The base of all plain data, and access to nested dicts by dotted key."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

Config = dict[str, Any]
Value = bool | int | str
Candidate = dict[str, Value]
Phase = Literal["start_up", "forward", "backward", "update", "evaluate", "save"]


class Data(BaseModel):
    """Plain data that cannot be changed, and that can be stored or sent as JSON."""

    model_config = ConfigDict(frozen=True, protected_namespaces=())


def get_key(config: Config, key: str, default: Any = None) -> Any:
    """Gives the value at a dotted key, or `default` where it is missing or null."""
    value: Any = config
    for part in key.split("."):
        if not isinstance(value, dict) or value.get(part) is None:
            return default
        value = value[part]
    return value


def set_key(config: Config, key: str, value: Any) -> None:
    """Sets the value at a dotted key, and makes the sections on the way to it."""
    *parents, last = key.split(".")
    for part in parents:
        if config.get(part) is None:
            config[part] = {}
        config = config[part]
    config[last] = value


def locate_key(config: Config, key: str) -> tuple[Config, str]:
    """Gives the section that a dotted key lies in, and its name there. A missing section is empty, and is not made."""
    section_key, _, name = key.rpartition(".")
    section = get_key(config, section_key) if section_key else config
    if not isinstance(section, dict):
        return {}, name
    return section, name


def flatten(config: Config, prefix: str = "") -> Config:
    """Gives every value that is not a section, by its dotted key."""
    flat: Config = {}
    for key, value in config.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat
