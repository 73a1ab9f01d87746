import contextlib
import json
import os
import shutil
import subprocess

import pytest
from filelock import FileLock
from harness import Harness
from hypothesis import settings
from released_support import RELEASES, copy_project
from support import ROOT, TINY_JOB, Command

from autotune.knobs.build import build_trial
from autotune.launch.pool import Pool
from autotune.spec.trial import TrialLength
from autotune.tuning import planner, run
from autotune.tuning.local import local_workers
from autotune.worker import calls

# These go first, roughly the slowest first, so that two test workers end together. The first builds DeepSpeed's ops,
# so those that start beside it need none.
SLOW_FILES = (
    "test_knobs_arrive",
    "test_stopping",
    "test_run",
    "test_scripts",
    "test_script_knobs",
    "test_dry_scripts",
    "test_exported_layouts",
    "test_same_training",
    "test_tensor_and_expert_parallel",
    "test_service",
    "test_service_page",
    "test_toy_knob",
    "test_cluster",
    "test_unattended",
    "test_closed_terminals",
    "test_full_host",
    "test_slurm",
    "test_sweeps",
    "test_notebooks",
    "test_catching",
    "test_deadlines",
    "test_starting_again",
    "test_damage",
    "test_gpu_choice",
    "test_doctor",
    "test_workloads",
    "test_released_folders",
    "test_estimate_and_plan",
    "test_plan_answers",
    "test_gradient_check",
    "test_layouts",
    "test_wide_run",
    "test_predictions",
    "test_report",
    "test_doc_examples",
    "test_rank_servers",
    "test_building",
    "test_dry_runs",
    "test_saving",
    "test_architectures",
    "test_advice",
    "test_gathered_parameters",
    "test_liger",
    "test_quantization",
    "test_dpo",
    "test_wheel",
    "test_cases",
    "test_replay",
    "test_trials",
    "test_confirmation",
    "test_search",
    "test_timetable",
    "test_crashes",
    "test_optimizers",
    "test_exports",
    "test_released_service",
    "test_released_surface",
    "test_bad_input",
)

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """Gloo's threads wake and preempt each other, which makes ranks several times slower beside other work."""
    worker = getattr(config, "workerinput", None)
    if worker:
        cores = sorted(os.sched_getaffinity(0))
        position = int(worker["workerid"].removeprefix("gw"))
        os.sched_setaffinity(0, cores[position :: worker["workercount"]] or cores)
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_collection_modifyitems(items):
    places = {name: place for place, name in enumerate(SLOW_FILES)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))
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
def quick_builds(tmp_path_factory, pytestconfig):
    """Ops and compiled models are built without optimisation, once for all test workers, and apart from the user's."""
    if pytestconfig.option.markexpr == "gpu":  # these are about the real builds, which the machine may have already
        yield
        return
    session_folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        session_folder = session_folder.parent
    folder = session_folder / "builds"
    compiler = folder / "g++"
    with FileLock(session_folder / "builds.lock"):
        if not folder.exists():
            folder.mkdir()
            script = (ROOT / "tests/quick_compiler.sh").read_text()
            script = script.replace("$QUICK_HEADERS", str(ROOT / "tests/quick_headers"))
            compiler.write_text(script.replace("$REAL_CXX", os.environ.get("CXX", "c++")))
            compiler.chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        for name, path in {"CXX": compiler, "TORCH_EXTENSIONS_DIR": folder, "TORCHINDUCTOR_CACHE_DIR": folder}.items():
            patch.setenv(name, str(path))
        patch.setenv("HF_MODULES_CACHE", str(session_folder / "modules"))  # where a model's own code is copied
        patch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "0")  # or torch would build a trial program for each instruction set
        yield


@pytest.fixture(scope="module", autouse=True)
def no_command_is_left():
    yield
    while Command.started:
        Command.started.pop().kill()


class Bench(Harness):
    """The bench has real ranks on a real Ray, kept warm for all the tests that run single trials."""

    SHORT = TrialLength(most_timed=1)

    def space(self, knobs=None, **options):
        return super().space(**TINY_JOB | {"global_batch": 2 * self.gpus, "baseline": knobs or {}} | options)

    def trial(self, knobs=None, length=None, **options):
        space = self.space(knobs, **options)
        return build_trial(space.setup, space.baseline).model_copy(update={"length": length or self.SHORT})

    def run(self, knobs=None, **options):
        return super().run(self.trial(knobs, **options))


@contextlib.contextmanager
def open_bench(workers, folder, gpus):
    with contextlib.closing(Pool(None, folder / "ray.log")) as pool:
        yield Bench(pool, workers, folder, gpus)


class Lent:
    """This lends a started pool or started workers to a run that would start its own.

    Each method named in `answers` does nothing, and gives that answer.
    """

    def __init__(self, lent, **answers):
        self._lent = lent
        vars(self).update({name: lambda *_, answer=answer, **__: answer for name, answer in answers.items()})

    def __getattr__(self, name):
        return getattr(self._lent, name)


class RememberingWorkers(Lent):
    """These are real workers that answer a repeated probe or dry run from the first one, for tests share models."""

    REPEATABLE = (calls.PROBE_CAPABILITIES, calls.PROBE_MODEL, calls.CHECK_BASE, calls.DRY_RUN)

    def __init__(self, lent):
        super().__init__(lent)
        self._started = {}

    def start(self, call, request, *arguments, **options):
        if call is calls.SERVE_SCRIPT:  # these scripts need not be the first to import transformers
            return self._lent.start(call, request, *arguments)
        if arguments or options or call not in self.REPEATABLE:
            return self._lent.start(call, request, *arguments, **options)
        message = json.dumps(call.message(request))
        earlier = self._started.get(message)
        if not earlier or earlier.exit_code != 0:
            self._started[message] = self._lent.start(call, request)
        return self._started[message]


@pytest.fixture(scope="session")
def workers(cpu_ranks, quick_builds):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)
        started = local_workers()
    with contextlib.closing(started):
        yield RememberingWorkers(started)


@pytest.fixture
def warm(workers, monkeypatch, tmp_path):
    """Lets `estimate` and `plan` use the workers that are already there, and keeps their files out of the checkout."""
    monkeypatch.setattr(planner, "local_workers", lambda python=None: Lent(workers, close=None))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def bench(workers, tmp_path_factory):
    with open_bench(workers, tmp_path_factory.mktemp("bench"), 2) as opened:
        yield opened


@pytest.fixture
def warm_ranks(bench, warm, monkeypatch):
    """Lets `tune` use the bench's two ranks."""
    pool = Lent(bench.pool, connect=bench.gpus, reserve=bench.hardware, close=None)
    monkeypatch.setattr(run, "Pool", lambda address, log, python: pool)
    monkeypatch.setattr(run, "local_workers", lambda log, python: Lent(bench.workers, close=None))


@pytest.fixture(scope="module")
def gpu_bench(workers, cpu_ranks, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        if cpu_ranks:
            patch.setenv("CUDA_VISIBLE_DEVICES", cpu_ranks)
        else:
            patch.delenv("CUDA_VISIBLE_DEVICES")
        with open_bench(workers, tmp_path_factory.mktemp("gpu"), None) as opened:
            yield opened


@pytest.fixture(params=RELEASES)
def release(request, tmp_path, monkeypatch):
    """Gives a release's version, and makes a copy of its project the working directory."""
    monkeypatch.chdir(copy_project(request.param, tmp_path))
    return request.param


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program) as launched:
        yield launched


@pytest.fixture
def page(browser):
    """Gives a page in a real browser, which must report no error."""
    with browser.new_page(viewport={"width": 1280, "height": 900}) as opened:
        errors = []
        opened.on("pageerror", lambda error: errors.append(error))
        yield opened
        assert errors == []


@pytest.fixture
def still_service(tmp_path, monkeypatch):
    """Gives a service whose queue stands still."""
    from page_support import StillService

    started = StillService(tmp_path)
    monkeypatch.chdir(tmp_path / "files")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # any text may be taken for a Hub id
    yield started
    started.stop()
