"""Packs the user's Python functions, so that ranks in other processes can call them."""

import base64
import contextlib
import hashlib
import inspect
import pickletools
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from autotune.spec.errors import BadInput
from autotune.spec.units import MIB, format_size
from autotune.spec.workload import Factory

MAX_BYTES = 16 * MIB  # the pickle is sent to every rank of every trial
# cloudpickle's name for a class, and the file that a notebook's cell pretends to be.
_DIFFERS_BY_SESSION = re.compile(r"[0-9a-f]{32}|.*\.py|<ipython-input.*")


def pack_factory(
    model: Callable[..., Any], batches: Callable[..., Any] | None, loss: Callable[..., Any] | None
) -> Factory:
    """Pickles the three functions with all that they refer to, or raises `BadInput`."""
    import cloudpickle

    if hasattr(model, "state_dict") and not isinstance(model, type):
        raise BadInput("model: is a built module, and each rank builds its own. Give a function: lambda: MyModel().")
    if batches is None:
        raise BadInput("batches: is missing. Give a function that takes the micro batch size, and returns batches.")
    try:
        pickled = cloudpickle.dumps((model, batches, loss))
    except Exception as error:  # whatever the user's objects raise
        raise BadInput(
            f"model: it, batches or loss uses something that cannot be sent to another process ({error}). "
            "Create that inside the function."
        ) from None
    if len(pickled) > MAX_BYTES:
        raise BadInput(
            f"model: it, batches and loss carry {format_size(len(pickled))} of data, and the limit is "
            f"{format_size(MAX_BYTES)}. Load the data inside the function, or keep only a few batches of it."
        )
    name = getattr(model, "__name__", "")
    return Factory(
        name=name if name.isidentifier() else "model",
        pickled=base64.b64encode(pickled).decode(),
        digest=_digest(pickled, [model, batches, loss]),
        import_paths=[str(Path(path).absolute()) for path in sys.path],
    )


def _digest(pickled: bytes, functions: list[Any]) -> str:
    """Gives a digest that changes with the functions, and not from one Python session to the next."""
    digest = hashlib.sha256()
    for opcode, argument, _ in pickletools.genops(pickled):
        differs_by_session = isinstance(argument, str) and _DIFFERS_BY_SESSION.fullmatch(argument)
        if opcode.name != "FRAME" and not differs_by_session:
            digest.update(f"{opcode.name}{argument!r}".encode())
    for function in functions:  # one from a module is pickled by its name alone
        module = inspect.getmodule(function)
        if module and module.__name__ != "__main__":
            with contextlib.suppress(OSError, TypeError):
                digest.update(inspect.getsource(module).encode())
    return digest.hexdigest()
