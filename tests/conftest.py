import contextlib
import os
import shutil
import subprocess

import pytest
from harness import Harness
from hypothesis import settings
from support import TINY_JOB, Command

from autotune.api import desk, run
from autotune.api.local import local_workers
from autotune.launch.pool import Pool
from autotune.spec.trial import Trial, TrialLength

# These go first, so that two workers end together.
SLOW_FILES = ("cluster", "knobs_arrive", "notebooks", "run", "scripts", "service", "stopping", "sweeps", "workloads")

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """Gloo's threads wake and preempt each other, which makes ranks several times slower beside other work."""
    if worker := getattr(config, "workerinput", None):
        cores, position = sorted(os.sched_getaffinity(0)), int(worker["workerid"].removeprefix("gw"))
        os.sched_setaffinity(0, cores[position :: worker["workercount"]] or cores)
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in SLOW_FILES)
    has_gpu = shutil.which("nvidia-smi") and subprocess.run(["nvidia-smi", "-L"], capture_output=True).returncode == 0
    for item in items:
        if item.get_closest_marker("gpu") and not has_gpu:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="session", autouse=True)
def cpu_ranks():
    """Every test runs on CPU ranks, also on a machine with GPUs, unless it uses this to get them back."""
    with pytest.MonkeyPatch.context() as patch:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield visible


@pytest.fixture(scope="session", autouse=True)
def quick_builds(tmp_path_factory):
    """Ops and compiled models are built without optimisation, in a third of the time, and apart from the user's."""
    folder = tmp_path_factory.mktemp("builds")
    compiler = folder / "g++"
    compiler.write_text(f'#!/bin/sh\nexec {os.environ.get("CXX", "c++")} "$@" -O0 -g0\n')
    compiler.chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        for name, path in {"CXX": compiler, "TORCH_EXTENSIONS_DIR": folder, "TORCHINDUCTOR_CACHE_DIR": folder}.items():
            patch.setenv(name, str(path))
        yield


@pytest.fixture(scope="module", autouse=True)
def no_command_is_left():
    yield
    while Command.started:
        Command.started.pop().kill()


class Bench(Harness):
    """Real ranks on a real Ray, kept warm for all the tests that run single trials."""

    SHORT = TrialLength(most_timed=3)

    def space(self, knobs=None, **options):
        return super().space(**TINY_JOB | {"global_batch": 2 * self.gpus, "baseline": knobs or {}} | options)

    def trial(self, knobs=None, length=None, **options):
        space = self.space(knobs, **options)
        return Trial.of(space.setup, space.baseline).model_copy(update={"length": length or self.SHORT})

    def run(self, knobs=None, **options):
        return super().run(self.trial(knobs, **options))


@contextlib.contextmanager
def open_bench(workers, folder, gpus):
    with contextlib.closing(Pool(None, folder / "ray.log")) as pool:
        yield Bench(pool, workers, folder, gpus)


class Lent:
    """A pool or workers that are already started, for a run that would start its own."""

    def __init__(self, lent, **answers):
        self._lent = lent
        vars(self).update({name: lambda *_, answer=answer, **__: answer for name, answer in answers.items()})

    def __getattr__(self, name):
        return getattr(self._lent, name)


@pytest.fixture(scope="session")
def workers(cpu_ranks, quick_builds):
    with contextlib.closing(local_workers()) as started:
        yield started


@pytest.fixture
def warm(workers, monkeypatch, tmp_path):
    """Lets `estimate` and `plan` use the workers that are already there, and keeps their files out of the checkout."""
    monkeypatch.setattr(desk, "local_workers", lambda: Lent(workers, close=None))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def bench(workers, tmp_path_factory):
    with open_bench(workers, tmp_path_factory.mktemp("bench"), 2) as opened:
        yield opened


@pytest.fixture
def warm_ranks(bench, warm, monkeypatch):
    """Lets `tune` use the bench's two ranks."""
    pool = Lent(bench.pool, connect=bench.gpus, reserve=bench.hardware, close=None)
    monkeypatch.setattr(run, "Pool", lambda address, log: pool)
    monkeypatch.setattr(run, "local_workers", lambda log: Lent(bench.workers, close=None))


@pytest.fixture(scope="module")
def gpu_bench(workers, cpu_ranks, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", cpu_ranks) if cpu_ranks else patch.delenv("CUDA_VISIBLE_DEVICES")
        with open_bench(workers, tmp_path_factory.mktemp("gpu"), None) as opened:
            yield opened


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program) as launched:
        yield launched


@pytest.fixture
def page(browser):
    """In a real browser, which must report no error."""
    with browser.new_page(viewport={"width": 1280, "height": 900}) as opened:
        errors = []
        opened.on("pageerror", lambda error: errors.append(error))
        yield opened
        assert errors == []
