import contextlib
import os
import shutil
import subprocess
from types import SimpleNamespace

import pytest
from hypothesis import settings
from support import TINY_JOB

from autotune.api import desk
from autotune.api.local import local_workers, probe
from autotune.api.stored_runner import StoredRunner
from autotune.launch.pool import Pool
from autotune.spec.inputs import Inputs
from autotune.spec.job import read_job
from autotune.spec.trial import Schedule, Trial
from autotune.store.run_folder import RunFolder

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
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


class Bench:
    """Real ranks on a real Ray, kept warm for all the tests that run single trials."""

    SHORT = Schedule(most_timed=3)

    def __init__(self, pool, workers, folder, gpus):
        self.gpus = pool.connect(gpus, 1, lambda: None)
        self.hardware = pool.reserve(1, lambda: None)
        self.pool, self.workers, self.folder = pool, workers, RunFolder(folder)
        self.next_number = 0

    def space(self, knobs=None, **options):
        job = TINY_JOB | {"gpus": self.gpus, "global_batch": 2 * self.gpus, "baseline": knobs or {}} | options
        inputs = Inputs.read(read_job(None, job))
        return inputs.space(inputs.setup(probe(self.workers, inputs, lambda: None), self.hardware, self.gpus))

    def trial(self, knobs=None, schedule=None, **options):
        space = self.space(knobs, **options)
        return Trial.of(space.setup, space.baseline).model_copy(update={"schedule": schedule or self.SHORT})

    def start(self, trial, patience=None):
        self._runner = StoredRunner(self.pool, self.folder, patience)
        self._runner.start(self.next_number, trial)
        self.next_number += 1

    def finish(self):
        return self._runner.wait(900)

    def run(self, knobs=None, **options):
        self.start(self.trial(knobs, **options))
        return self.finish()


@contextlib.contextmanager
def open_bench(workers, folder, gpus):
    with contextlib.closing(Pool(None, folder / "ray.log")) as pool:
        yield Bench(pool, workers, folder, gpus)


@pytest.fixture(scope="session")
def workers(cpu_ranks):
    with contextlib.closing(local_workers()) as started:
        yield started


@pytest.fixture
def warm(workers, monkeypatch, tmp_path):
    """Lets `estimate` and `plan` use the workers that are already there, and keeps their files out of the checkout."""
    monkeypatch.setattr(desk, "local_workers", lambda: SimpleNamespace(start=workers.start, close=lambda: None))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def bench(workers, tmp_path_factory):
    with open_bench(workers, tmp_path_factory.mktemp("bench"), 2) as opened:
        yield opened


@pytest.fixture(scope="module")
def gpu_bench(workers, cpu_ranks, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", cpu_ranks) if cpu_ranks else patch.delenv("CUDA_VISIBLE_DEVICES")
        with open_bench(workers, tmp_path_factory.mktemp("gpu"), None) as opened:
            yield opened


@pytest.fixture
def page():
    """In a real browser, which must report no error."""
    from playwright.sync_api import sync_playwright

    program = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program) as browser:
        opened, errors = browser.new_page(viewport={"width": 1280, "height": 900}), []
        opened.on("pageerror", lambda error: errors.append(error))
        yield opened
        assert errors == []
