"""Runs one of our modules in an interpreter that need not have this package: python boot.py MODULE [ARGUMENT...]

That interpreter is shown this package and two small libraries, and never the folder that they are installed in. So
nothing of the tuner's can take the place of a library that the user trains with. This file imports only from the
standard library.
"""

import importlib.abc
import importlib.machinery
import importlib.util
import json
import os
import runpy
import sys
import sysconfig
from pathlib import Path
from types import ModuleType

LENT_VARIABLE = "AUTOTUNE_LENT"  # by library, the folder that the tuner has it in
# Workers need these, and DeepSpeed does not bring them. Both are plain Python, or fall back to it.
_LENT_LIBRARIES = ("cloudpickle", "wrapt")


class _Finder:
    """Finds a few packages, each in a folder that is not on the import path."""

    def __init__(self, folders: dict[str, str]) -> None:
        self._folders = folders

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        """Answers the import system."""
        if name not in self._folders:
            return None
        return importlib.machinery.PathFinder.find_spec(name, [self._folders[name]])


class _UsersFirst(importlib.abc.Loader):
    """Answers `import autotune` with the user's own module of that name if there is one, and else with this package."""

    def __init__(self, package: ModuleType) -> None:
        self._package = package

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        """Answers the import system."""
        if name != "autotune":
            return None
        found = importlib.machinery.PathFinder.find_spec(name)
        if found and not _is_the_tuner(found):
            return found
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        """Puts the package back as it was loaded."""
        sys.modules["autotune"] = self._package


def _is_the_tuner(spec: importlib.machinery.ModuleSpec) -> bool:
    return any(Path(folder, "spec", "trial.py").exists() for folder in spec.submodule_search_locations or [])


def give_up_our_name() -> None:
    """Lets the user's code, which is about to run in this process, import an `autotune.py` of its own.

    Our modules go on working, because each is found through its own subpackage, which stays loaded.
    """
    sys.meta_path.insert(0, _UsersFirst(sys.modules.pop("autotune")))


def lending() -> dict[str, str]:
    """Gives the variable by which another interpreter finds the libraries that this one lends."""
    folders = {}
    for name in _LENT_LIBRARIES:
        spec = importlib.util.find_spec(name)
        if spec and spec.origin:
            folders[name] = str(Path(spec.origin).parents[1])
    return {LENT_VARIABLE: json.dumps(folders)}


def borrow() -> None:
    """Makes this very package importable, and the lent libraries wherever the interpreter has none of its own."""
    ours = _Finder({"autotune": str(Path(__file__).parents[2])})
    lent = _Finder(json.loads(os.environ.get(LENT_VARIABLE, "{}")))
    sys.meta_path[:] = [ours, *sys.meta_path, lent]


def find_own_programs() -> None:
    """Does what activating the environment would. torch looks for ninja on the PATH whenever it builds an op."""
    programs = sysconfig.get_path("scripts")
    if programs not in os.get_exec_path():
        os.environ["PATH"] = os.pathsep.join([programs, *os.get_exec_path()])


def main() -> None:
    """Runs the module as `python -m` would, but without the current folder, where a user may have a `torch.py`."""
    own_folder = Path(__file__).resolve().parent
    sys.path[:] = [path for path in sys.path if Path(path) != own_folder]
    borrow()
    find_own_programs()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
