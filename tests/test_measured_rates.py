"""`run` measures its GPUs before it searches. CPU ranks run the same code here, on small tensors."""

import time
from types import SimpleNamespace

import pytest
import torch
from conftest import Lent
from support import TINY_JOB

from autotune.inputs.inputs import Inputs
from autotune.inputs.job import read_job
from autotune.spec.errors import MachineLost, RunFailed
from autotune.spec.rates import RatesRequest
from autotune.spec.units import GIB, MIB
from autotune.store.run_folder import RunFolder
from autotune.training.devices import cuda
from autotune.training.devices.device import Device
from autotune.training.probes import rates
from autotune.tuning import measuring
from autotune.tuning.prepare import Preparation

JOB = TINY_JOB | {"gpus": 2, "global_batch": 4}
OUR_OWN_LOOP = SimpleNamespace(command=None, python=None)


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(measuring, "MOST_BYTES", MIB)
    monkeypatch.setattr(measuring, "SECONDS_EACH", 0.05)


def preparation(bench, folder, check=lambda: None, **methods):
    pool = Lent(bench.pool, connect=bench.gpus, reserve=bench.hardware, why_not_built=None)
    vars(pool).update(methods)
    return Preparation(pool, bench.estimator, RunFolder(folder), SimpleNamespace(say=print), check)


def measured(bench, logs, pool=None, check=lambda: None, **options):
    setup = bench.space(**options).setup
    job = read_job(None, options)
    return setup, measuring.with_measured_rates(setup, job, pool or bench.pool, logs, check)


def must_not_measure(*_):
    raise AssertionError("it measured")


def test_a_run_measures_once_and_keeps_the_rates(bench, small, tmp_path, monkeypatch):
    monkeypatch.setattr(measuring, "MEASURED_DEVICES", ("cpu",))
    inputs = Inputs.read(read_job(None, JOB))
    after, space = preparation(bench, tmp_path).begin(inputs, OUR_OWN_LOOP, 2, False)
    card = space.setup.card
    assert min(card.matmul_tflops, card.collective_gb_per_s, card.host_copy_gb_per_s) > 0
    assert card.across_nodes_gb_per_s is None
    (note,) = [note for note in space.setup.notes if "measured" in note]
    assert f"{card.matmul_tflops:.3g} TFLOPS" in note
    assert (space.setup.hardware, after.folder()) == (bench.hardware, inputs.folder())

    stored = RunFolder(tmp_path).stored_setup()
    resumed = preparation(bench, tmp_path, measure=must_not_measure).resume(inputs, stored, False)
    assert (resumed.setup.card, resumed.setup.notes) == (card, space.setup.notes)


def test_cpu_ranks_are_not_measured(bench, tmp_path):
    inputs = Inputs.read(read_job(None, JOB))
    _, space = preparation(bench, tmp_path, measure=must_not_measure).begin(inputs, OUR_OWN_LOOP, 2, False)
    assert space.setup.card.matmul_tflops is None


def test_a_failure_leaves_the_rated_figures(bench, tmp_path):
    before, after = measured(bench, tmp_path / "rates", memory="64MiB")
    assert after.card == before.card
    assert "rated figures: RuntimeError: the memory limit leaves only 32" in after.notes[-1]
    assert "Traceback" in "".join(log.read_text() for log in (tmp_path / "rates").iterdir())


def test_a_hang_leaves_the_rated_figures(bench, small, tmp_path, monkeypatch):
    monkeypatch.setattr(measuring, "SECONDS_EACH", 600)
    started = time.monotonic()
    before, after = measured(bench, tmp_path, time="2s")
    assert after.card == before.card
    assert "no progress" in after.notes[-1]
    assert time.monotonic() - started < 60


@pytest.mark.parametrize(
    ("keys", "seconds"), [({"trial_timeout": "2h"}, 120), ({"trial_timeout": "30s"}, 30), ({"time": "5m"}, 60)]
)
def test_a_hang_costs_at_most_two_minutes(keys, seconds):
    assert measuring._patience(read_job(None, keys)) == seconds


def test_only_a_lost_machine_or_a_stop_ends_the_run(bench, tmp_path):
    pool = SimpleNamespace(measure=lambda request, logs, patience, check: check())

    def raising(error):
        def check():
            raise error

        return check

    assert "Disk quota" in measured(bench, tmp_path, pool, raising(RunFailed("Disk quota.")))[1].notes[-1]
    for error in (MachineLost, KeyboardInterrupt):
        with pytest.raises(error):
            measured(bench, tmp_path, pool, raising(error))


class Clockwork(Device):
    """Each call of the work takes a millisecond by this device's clock."""

    def __init__(self):
        self.calls = 0

    def tick(self, *_, **__):
        self.calls += 1

    def stamp(self):
        return self.calls / 1000

    def highest(self, values):
        return values


def test_the_rates_on_two_nodes_follow_nccls_definitions(monkeypatch):
    device = Clockwork()
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    monkeypatch.setattr(rates.dist, "new_subgroups", lambda size: (size, []))
    monkeypatch.setattr(rates.dist, "get_world_size", lambda group: group or 8)
    monkeypatch.setattr(rates.torch_api, "all_gather", device.tick)
    monkeypatch.setattr(torch, "mm", device.tick)
    monkeypatch.setattr(torch.Tensor, "copy_", device.tick)
    limits = {"memory_bytes": None, "host_memory_bytes": None, "most_bytes": MIB, "seconds": 0.01}
    found = rates.measure_rates(RatesRequest(device="cpu", gpus=8, precision="bf16", **limits), device)
    assert found.model_dump() == pytest.approx(
        {
            "matmul_tflops": 2 * 256**3 / 1e9,
            "host_copy_gb_per_s": MIB / 4 / 1e6,
            "collective_gb_per_s": MIB / 2 * (3 / 4) / 1e6,
            "across_nodes_gb_per_s": MIB / 2 * (7 / 8) / 4 / 1e6,
        }
    )


def test_a_gpu_copies_from_pinned_memory(monkeypatch):
    monkeypatch.setattr(torch, "empty", lambda size, **options: options)
    assert cuda.CudaDevice.host_buffer(None, 8)["pin_memory"]


@pytest.mark.gpu
def test_real_gpus_reach_a_plausible_share_of_their_rated_figures(gpu_bench, tmp_path):
    before, after = measured(gpu_bench, tmp_path, precision=None, memory=f"{4 * GIB}B")
    rated, card = before.card, after.card
    assert "were measured" in after.notes[-1], after.notes[-1]
    assert 0.2 < card.matmul_tflops / rated.tflops < 1.3
    assert 0.05 < card.host_copy_gb_per_s / rated.host_gb_per_s < 1.1
    assert (card.collective_gb_per_s is None) == (gpu_bench.gpus == 1)
