"""The base of all plain data, and access to nested dicts by dotted key."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

Config = dict[str, Any]
Value = bool | int | str
Candidate = dict[str, Value]
Phase = Literal["start_up", "forward", "backward", "update", "evaluate", "save"]


class Data(BaseModel):
    model_config = ConfigDict(frozen=True, protected_namespaces=())


def get_key(config: Config, key: str, default: Any = None) -> Any:
    value: Any = config
    for part in key.split("."):
        if not isinstance(value, dict) or value.get(part) is None:
            return default
        value = value[part]
    return value


def set_key(config: Config, key: str, value: Any) -> None:
    *parents, last = key.split(".")
    for part in parents:
        if config.get(part) is None:
            config[part] = {}
        config = config[part]
    config[last] = value


def flatten(config: Config, prefix: str = "") -> Config:
    flat: Config = {}
    for key, value in config.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
