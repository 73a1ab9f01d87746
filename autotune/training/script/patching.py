"""Wrapping other libraries' functions, without importing them before the script does."""

from collections.abc import Callable
from typing import Any

import wrapt

Wrapper = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]  # the original, its instance, and the arguments


def wrap(module: str, name: str, wrapper: Wrapper) -> None:
    wrapt.register_post_import_hook(lambda imported: wrapt.wrap_function_wrapper(imported, name, wrapper), module)


def switch_off(module: str, name: str, result: object = None) -> None:
    wrap(module, name, lambda *_: result)
