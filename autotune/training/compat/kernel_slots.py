"""Finds the places where a layer of transformers calls an optional kernel.

A late transformers decorates a torch function with the kernel that may replace it. An earlier one, like a model's own
code, has a variable of the kernel's name, which is None without the package.
"""

import functools
import inspect
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch

from autotune.spec.fast_kernels import PACKAGE_OF_KERNEL

_FOR_ONE_TOKEN = ("update", "recurrent")  # words in the names of the kernels that only generation calls


class Slot(NamedTuple):
    """A global variable of a model's Python module, through which its layers call a kernel."""

    module: ModuleType
    name: str
    kernel: str  # as its package names it
    fallback: Any  # the torch function, if the variable holds one


def slots_of(layer: torch.nn.Module) -> list[Slot]:
    """Gives the slots that the layer's own methods use in training, directly or through their module's functions."""
    return _slots_of_class(type(layer))  # type: ignore[arg-type]


@functools.cache
def _slots_of_class(kind: type) -> list[Slot]:
    module = sys.modules.get(kind.__module__)
    slots = _slots_in(module) if module else {}
    if not slots:
        return []
    names: set[str] = set()
    waiting = list(vars(kind).values())
    while waiting:
        new_names = set(_names_used_by(waiting.pop())) - names
        names |= new_names
        waiting += [vars(module).get(name) for name in new_names if name not in slots]
    return [slot for name, slot in slots.items() if name in names]


@functools.cache
def _slots_in(module: ModuleType) -> dict[str, Slot]:
    """The cache also keeps what a variable first held, once a dry run has replaced it."""
    if "modeling" not in module.__name__:
        return {}
    slots = {}
    for name, value in vars(module).items():
        kernel = _kernel_of_decorated(value)
        if kernel and not any(word in kernel for word in _FOR_ONE_TOKEN):
            slots[name] = Slot(module, name, kernel, value)
        elif name in PACKAGE_OF_KERNEL:
            slots[name] = Slot(module, name, name, vars(module).get(f"torch_{name}"))
    return slots


def _kernel_of_decorated(value: Any) -> str | None:
    function = _function_in(value)
    enclosed = _enclosed_by(function) if function else {}
    return enclosed.get("func_name") if "torch_function" in enclosed else None


def _names_used_by(value: Any) -> Iterator[str]:
    function = _function_in(value)
    if function:
        yield from inspect.unwrap(function).__code__.co_names


def _function_in(value: Any) -> FunctionType | None:
    """Where the package `kernels` is installed, it hides a decorated function in a torch module."""
    if isinstance(value, torch.nn.Module):
        value = _enclosed_by(type(value).forward).get("func")
    return value if isinstance(value, FunctionType) else None


def _enclosed_by(function: Any) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}
