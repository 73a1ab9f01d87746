"""The helpers that every patch of another library goes through.

Each fails when its target is missing. A plain assignment would add an attribute that nothing reads, and a library's
new version would then run unpatched without a word.
"""

import contextlib
import traceback
from collections.abc import Callable, Iterator
from types import CellType, FrameType
from typing import Any

import wrapt

Wrapper = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]  # the original, its instance, and the arguments


class MissingTarget(RuntimeError):
    """A library no longer has something that we patch."""


def _missing(owner_name: str, name: str) -> MissingTarget:
    return MissingTarget(f"{owner_name} has no {name} to patch, so this version of it is not supported")


def replace(owner: object, name: str, replacement: object) -> Any:
    """Puts `replacement` in the place of an attribute for the rest of the process's life, and gives the original."""
    if not hasattr(owner, name):
        raise _missing(getattr(owner, "__name__", type(owner).__name__), name)
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    return original


@contextlib.contextmanager
def replaced(owner: object, name: str, replacement: object) -> Iterator[None]:
    """Puts `replacement` in the place of an attribute of a module or an instance, until the block ends."""
    original = replace(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)


def replace_nested(function: Callable[..., Any], path: str, replacement: Callable[..., Any]) -> Any:
    """Replaces a function that is defined inside another, and so is an attribute of nothing. Gives the original.

    In the path "a.b", `function` calls `a` from its enclosing scope, and `a` calls `b`, which is replaced.
    """
    *callers, target = path.split(".")
    for name in callers:
        function = _closure_cell(function, name).cell_contents
    cell = _closure_cell(function, target)
    original, cell.cell_contents = cell.cell_contents, replacement
    return original


def _closure_cell(function: Callable[..., Any], name: str) -> CellType:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    if name not in cells:
        raise _missing(f"{function.__module__}.{function.__qualname__}", name)
    return cells[name]


def wrap(module: str, name: str, wrapper: Wrapper) -> None:
    """Wraps a function once its module is imported, which a user's script must be the first to do."""

    def wrap_now(imported: object) -> None:
        try:
            wrapt.wrap_function_wrapper(imported, name, wrapper)
        except AttributeError:
            raise _missing(module, name) from None

    wrapt.register_post_import_hook(wrap_now, module)


def package_that_called(frame: FrameType, passing_over: str | None = None) -> str:
    """Names the package that called a wrapped function. `frame` is the one above the wrapper's."""
    packages = (str(each.f_globals.get("__name__")).partition(".")[0] for each, _ in traceback.walk_stack(frame))
    in_between = ("wrapt", passing_over)  # wrapt has frames where it is not compiled
    return next((package for package in packages if package not in in_between), "")


def switch_off(module: str, name: str, result: object = None) -> None:
    """Makes a function do nothing but return `result`."""
    wrap(module, name, lambda *_: result)
