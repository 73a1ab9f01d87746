"""Runs a function of the tests in a forked worker, where torch and DeepSpeed are already imported."""

from pathlib import Path

_CALL = """
[__import__("sys").path.insert(0, folder), __import__("pkgutil").resolve_name(function)(*arguments)][1]
"""


def in_worker(workers, function, *arguments, **options):
    # A fork has its server's import path, which does not hold the tests.
    names = {"folder": str(Path(__file__).parent), "function": function, "arguments": arguments}
    return workers.start("builtins:eval", _CALL.strip(), names, **options).answer()
