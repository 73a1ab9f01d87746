"""Puts the hook into a Python process of the user's command. Any version of Python 3 may come to run this."""

import importlib
import importlib.util
import sys
from pathlib import Path


def _install_hook() -> None:
    boot_file = Path(__file__).parents[3] / "worker" / "boot.py"
    spec = importlib.util.spec_from_file_location("autotune_boot", boot_file)
    assert spec
    assert spec.loader
    boot = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(boot)
    boot.borrow()
    importlib.import_module("autotune.training.catch.hook").install()
    boot.give_up_our_name()


def _run_the_one_that_this_hides() -> None:
    """Debian has a sitecustomize, and so do some clusters."""
    sys.path[:] = [path for path in sys.path if Path(path) != Path(__file__).parent]
    this = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    _run_the_one_that_this_hides()
    if hasattr(sys, "orig_argv"):  # from Python 3.10
        _install_hook()
