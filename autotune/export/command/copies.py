"""The changed copies of the user's files, and the diff of them all."""

import difflib
import os
from pathlib import Path

import yaml

from autotune.export.bundle import as_json
from autotune.export.command.settings_text import changed_content, changed_text
from autotune.export.command.sources import OwnFile
from autotune.spec.data import Config

DIFF_FILE = "changes.diff"


class Copies:
    """Collects the files of an export. Each keeps the name of its original."""

    def __init__(self, folder: Path, users_folder: str) -> None:
        self.files: dict[str, str] = {}
        self.cautions: list[str] = []
        self._folder = folder
        self._users_folder = users_folder
        self._diffs: list[str] = []

    def add(self, text: str, original: OwnFile | None, name: str = "") -> Path:
        """Adds a changed copy of `original`, or a new file that is called `name`. Gives its path."""
        name = original.path.name if original else name
        while name in self.files:
            name = f"other_{name}"
        self.files[name] = text
        if original:
            self._diffs.append(_diff(original.text(), text, os.path.relpath(original.path, self._users_folder)))
        return self._folder / name

    def add_changed(self, original: OwnFile, changes: Config) -> Path:
        """Adds a copy of a YAML or JSON file with other values for some dotted keys. Gives its path."""
        text = changed_text(original.text(), changes)
        if text is None:
            content = changed_content(original.content(), changes)
            text = as_json(content) if original.path.suffix == ".json" else yaml.safe_dump(content, sort_keys=False)
            self.cautions.append(f"{original.name} had to be written anew, so its copy lacks its comments.")
        return self.add(text, original)

    def with_diff(self) -> dict[str, str]:
        """Gives the text of every file by its name."""
        return self.files | {DIFF_FILE: "".join(self._diffs)}


def _diff(before: str, after: str, name: str) -> str:
    lines = difflib.unified_diff(before.splitlines(keepends=True), after.splitlines(keepends=True), name, name)
    return "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)
