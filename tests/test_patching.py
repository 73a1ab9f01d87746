"""The helpers that every patch of a library goes through."""

import importlib
import sys
import uuid
from types import SimpleNamespace

import pytest

from autotune.training.compat.patching import MissingTarget, replace, replace_nested, replaced, switch_off, wrap


@pytest.fixture
def library(tmp_path, monkeypatch):
    """Gives the name of a module that has not been imported yet. Import hooks last, so each test gets a new one."""
    name = f"library_{uuid.uuid4().hex}"
    (tmp_path / f"{name}.py").write_text("def double(x):\n    return 2 * x\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield name
    sys.modules.pop(name, None)


def make_nested():
    def inner():
        return "original"

    def middle():
        return inner()

    def outer():
        return middle()

    return outer


def test_replace_gives_the_original():
    owner = SimpleNamespace(size=1)
    assert replace(owner, "size", 2) == 1
    assert owner.size == 2


def test_replace_refuses_a_missing_target_and_adds_nothing(library):
    module = importlib.import_module(library)
    with pytest.raises(MissingTarget, match=f"{library} has no range to patch"):
        replace(module, "range", list)
    assert not hasattr(module, "range")


def test_replaced_restores_the_original_after_an_error():
    owner = SimpleNamespace(size=1)
    with pytest.raises(KeyError), replaced(owner, "size", 2):
        assert owner.size == 2
        raise KeyError
    assert owner.size == 1


def test_replace_nested_changes_only_the_closure_that_it_is_given():
    patched = make_nested()
    untouched = make_nested()
    replace_nested(patched, "middle.inner", lambda: "replacement")
    assert patched() == "replacement"
    assert untouched() == "original"


@pytest.mark.parametrize("path", ["gone.inner", "middle.gone", "middle.inner.gone"])
def test_replace_nested_refuses_a_missing_step(path):
    with pytest.raises(MissingTarget, match="has no gone to patch"):
        replace_nested(make_nested(), path, print)


def test_wrap_waits_for_the_import(library):
    wrap(library, "double", lambda original, _, args, kwargs: original(*args, **kwargs) + 1)
    assert library not in sys.modules
    assert importlib.import_module(library).double(3) == 7


def test_wrap_refuses_a_missing_target_as_the_module_is_imported(library):
    wrap(library, "triple", print)
    with pytest.raises(MissingTarget, match=f"{library} has no triple to patch"):
        importlib.import_module(library)


def test_switch_off_also_works_after_the_import(library):
    module = importlib.import_module(library)
    switch_off(library, "double", result="nothing")
    assert module.double(3) == "nothing"
