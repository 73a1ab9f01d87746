"""Finds the places from which a script takes its settings: its words, its files, or its own code."""

import contextlib
import enum
import itertools
from dataclasses import dataclass
from pathlib import Path

import yaml

from autotune.export.command import settings_text
from autotune.export.command.shell_line import option_name
from autotune.inputs.base.accelerate_file import is_accelerate_config
from autotune.inputs.text.encoding import to_text
from autotune.inputs.text.file_limits import MAX_BYTES
from autotune.inputs.text.files import read_json_or_yaml
from autotune.spec.data import Config, get_key
from autotune.spec.deepspeed_keys import BATCH_KEYS, ZERO
from autotune.spec.errors import BadInput
from autotune.spec.workload import Script

ACCELERATE_LINK = "deepspeed_config.deepspeed_config_file"
ACCELERATE_OPTIONS = ("config_file", "accelerate_config")  # the second is trl's
_CONFIG_OPTIONS = ("deepspeed_config", "deepspeed")
_TRAINERS_OPTION = "per_device_train_batch_size"


class Route(enum.Enum):
    """The way by which a DeepSpeed config reaches a script."""

    ARGUMENT = enum.auto()
    ACCELERATE = enum.auto()
    CODE = enum.auto()


@dataclass(frozen=True)
class OwnFile:
    """A file of the user's."""

    name: str  # as their command or their settings have it
    path: Path

    def text(self) -> str:
        """Reads it, with its own line ends and spaces."""
        return to_text(self.path.read_bytes())

    def content(self) -> Config:
        """Gives its keys, or none if it is not a file of settings."""
        with contextlib.suppress(OSError, ValueError, yaml.YAMLError):
            is_small = self.path.is_file() and self.path.stat().st_size <= MAX_BYTES
            content = settings_text.load(self.text()) if is_small else None
            if isinstance(content, dict):
                return content
        return {}

    def is_deepspeed_config(self) -> bool:
        """Tells whether it has the keys that only such a config has."""
        with contextlib.suppress(BadInput, ValueError):
            return self.path.is_file() and bool({ZERO, *BATCH_KEYS[:2]} & read_json_or_yaml(self.path).content.keys())
        return False


class Sources:
    """The places of one script's settings, as the words of one command show them."""

    def __init__(self, script: Script, words: list[str]) -> None:
        self.words = words
        self._script = script
        self._on_the_line = _options_in(words)
        self.arguments_file = self._find_arguments_file()
        self.stated = (self.arguments_file.content() if self.arguments_file else {}) | self._on_the_line
        self.config_option = self._find_config_option()
        self.route = self._find_route()
        self.accelerate_file = self._find_accelerate_file() if self.route is Route.ACCELERATE else None
        self.config_file = self._find_config_file()

    @property
    def script_name(self) -> str:
        """The name by which the user knows their script."""
        launch = self._script.launch
        return launch.target if launch.is_module else Path(launch.target).name

    def takes(self, name: str) -> bool:
        """Tells whether the script takes an argument of the Trainer's from outside."""
        survey = self._script.survey
        if survey.recipe or name in survey.options:
            return True
        was_not_recorded = not survey.options  # as in release 0.1.0
        return was_not_recorded and _TRAINERS_OPTION in self._on_the_line and name != "attn_implementation"

    def is_in_the_file(self, name: str) -> bool:
        """Tells whether an argument belongs in the file of arguments. One on the command line would override that."""
        return self.arguments_file is not None and name not in self._on_the_line

    def _file(self, name: object) -> OwnFile:
        return OwnFile(str(name), Path(self._script.launch.folder, str(name)))

    def _find_arguments_file(self) -> OwnFile | None:
        survey = self._script.survey
        if survey.framework != "trainer":
            return None
        names = [word.partition("=")[2] if word.startswith("--") else word for word in self.words]
        for file in [self._file(name) for name in names if name.endswith((".yaml", ".yml", ".json"))]:
            keys = file.content().keys()
            if not keys or is_accelerate_config(file.content()) or file.is_deepspeed_config():
                continue
            is_the_trainers = _TRAINERS_OPTION in survey.options and 2 * len(keys & survey.options) > len(keys)
            if is_the_trainers or (survey.recipe == "axolotl" and "base_model" in keys):
                return file
        return None

    def _find_config_option(self) -> str | None:
        for name in _CONFIG_OPTIONS:
            if isinstance(self.stated.get(name), str | dict):
                return name
        for name, value in self._on_the_line.items():  # a script may have a name of its own for it
            if (
                name != "deepspeed_config_file"
                and str(value).endswith(".json")
                and self._file(value).is_deepspeed_config()
            ):
                return name
        return None

    def _find_route(self) -> Route:
        survey = self._script.survey
        if self.config_option:
            return Route.ARGUMENT
        if self._script.launch.environment.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true":
            return Route.ACCELERATE
        if survey.has_no_config and survey.framework == "trainer" and self.takes("deepspeed"):
            return Route.ARGUMENT
        if survey.has_no_config and "launch" in self.words:
            return Route.ACCELERATE
        return Route.CODE

    def _find_accelerate_file(self) -> OwnFile | None:
        names = [*(self.stated.get(option) for option in ACCELERATE_OPTIONS), self._script.launch.accelerate_file]
        files = [self._file(name) for name in names if name]
        return next((file for file in files if is_accelerate_config(file.content())), None)

    def _find_config_file(self) -> OwnFile | None:
        if self.route is Route.ARGUMENT:
            names = [self.stated.get(self.config_option or "")]
        elif self.route is Route.ACCELERATE:
            linked = get_key(self.accelerate_file.content(), ACCELERATE_LINK) if self.accelerate_file else None
            names = [self.stated.get("deepspeed_config_file"), linked]
        else:  # of several that the script names, we cannot tell which it took
            names = [name for name in self._script.settings if self._file(name).is_deepspeed_config()]
            names = names if len(names) == 1 else []
        files = [self._file(name) for name in names if isinstance(name, str)]
        return next((file for file in files if file.is_deepspeed_config()), None)


def _options_in(words: list[str]) -> Config:
    """Gives each option's value, which is True for a switch."""
    options: Config = {}
    for word, following in itertools.pairwise([*words, "--"]):
        name = option_name(word)
        if name and "=" in word:
            options[name] = word.partition("=")[2]
        elif name:
            options[name] = True if following.startswith("--") else following
    return options
