import time

import pytest
import torch

from autotune.spec.trial import TrialLength
from autotune.training.devices.device import Device
from autotune.training.devices.meter import Meter
from autotune.training.hooks import Hooks
from autotune.training.observer import Observer


class LoneDevice(Device):
    def take_peak(self):
        return 0

    def highest(self, values):
        return values


class Fp16Engine:
    """Skips updates as DeepSpeed does while it looks for a loss scale. These CPUs have no fp16."""

    def __init__(self, skipped):
        self.skipped, self.updates = skipped, 0

    def forward(self):
        return torch.tensor(float(self.updates))

    def backward(self, loss):
        pass

    def step(self):
        self.updates += 1

    def is_gradient_accumulation_boundary(self):
        return True

    def managed_gradient_accumulation(self):
        return True

    def was_step_applied(self):
        return self.updates not in self.skipped


def observe(engine, *hooks):
    observer = Observer(LoneDevice(), TrialLength(most_timed=3), hooks)
    observer.attach(engine)
    while not observer.done:
        engine.backward(engine.forward())
        engine.step()
    return observer.conclude().findings


def test_only_applied_updates_count():
    report = observe(Fp16Engine(skipped={1, 2, 6}))
    assert report["losses"] == [2, 3, 4, 6, 7]
    assert len(report["update_seconds"]) == 3


def test_a_trial_that_never_applies_an_update_fails():
    with pytest.raises(RuntimeError, match="skipped"):
        observe(Fp16Engine(skipped=range(1000)))


def test_a_hooks_work_is_in_no_phases_time():
    class Slow(Hooks):
        def before_forward(self, args, kwargs):
            time.sleep(0.1)

        def after_forward(self):
            time.sleep(0.1)

    report = observe(Fp16Engine(skipped=()), Slow())
    assert report["phase_seconds"]["forward"] < 0.1
    assert min(report["update_seconds"]) > 0.2


def test_hooks_hear_of_an_error_before_the_loop_does():
    heard = []

    class Failing(Hooks):
        def before_step(self):
            raise ValueError("from a hook")

        def on_error(self, error):
            heard.append(error)

    with pytest.raises(ValueError, match="from a hook") as raised:
        observe(Fp16Engine(skipped=()), Failing())
    assert heard == [raised.value]


def test_the_meter_counts_storages_not_views():
    with Meter(limit=1000) as meter:
        kept = torch.zeros(100)
        view = kept[:10]
        for _ in range(5):
            torch.zeros(100)
        assert meter.take_peak() == 800
        del kept
        with pytest.raises(torch.OutOfMemoryError):
            torch.zeros(151)
    assert view.numel() == 10
