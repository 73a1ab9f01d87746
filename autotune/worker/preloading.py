"""The imports that a fork server makes ahead, and the checks that its forks are as good as fresh interpreters."""

import contextlib
import gc
import importlib
import os
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

from autotune.worker import fork_safety


class Preload(NamedTuple):
    """What a fork server imports before its first fork."""

    modules: tuple[str, ...]  # in this order; the server stops short of the first that it cannot safely import
    late_variables: tuple[str, ...] = ()  # are set only in the forks, so no import may depend on them


def import_for_forks(preload: Preload) -> int:
    """Imports the modules, and counts those before the first that failed or that spoilt this process for forks."""
    gc.disable()
    with fork_safety.counting_gpus_without_the_driver():
        for position, module in enumerate(preload.modules):
            problem = _why_not_ahead(module, preload.late_variables)
            if problem:
                print(f"autotune: each process imports {module} for itself, because {problem}.", flush=True)
                return position
    gc.freeze()  # or every child's collector would walk, and so copy, all of these objects
    gc.enable()
    return len(preload.modules)


def _why_not_ahead(module: str, late_variables: tuple[str, ...]) -> str | None:
    try:
        with _noting_variables() as asked_for:
            importlib.import_module(module)
    except Exception:  # each task then meets the broken library itself, and reports its error
        traceback.print_exc()
        return "importing it failed"
    if fork_safety.has_touched_a_gpu():
        return "importing it starts the GPU's driver"
    too_early = sorted(asked_for.intersection(late_variables))
    return f"importing it reads {too_early[0]}" if too_early else None


@contextlib.contextmanager
def _noting_variables() -> Iterator[set[str]]:
    """Gives the names of the environment variables that Python code asks for within the block."""
    asked_for: set[str] = set()
    usual: Any = type(os.environ)

    class Noting(usual):
        def __getitem__(self, name: str) -> Any:
            asked_for.add(name)
            return super().__getitem__(name)

    os.environ.__class__ = Noting
    try:
        yield asked_for
    finally:
        os.environ.__class__ = usual
