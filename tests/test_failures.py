import signal
import socket
import threading

import pytest
import ray
import torch
from support import make_space

from autotune.knobs.build import build_trial
from autotune.launch.failures import MachineError, classify, find_failure
from autotune.launch.node_state import NodeState, RankState
from autotune.launch.ray_driver import _for_the_tuner
from autotune.launch.slot import Slot
from autotune.spec.errors import MachineLost
from autotune.spec.record import Failure, RankReport
from autotune.training.devices.cpu import CpuDevice
from autotune.training.devices.cuda import DeviceBusy
from autotune.training.failure import KnobIgnored, describe_failure
from autotune.training.observer import Observation


@pytest.mark.parametrize(
    ("message", "details", "status"),
    [
        ("OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB", {}, "oom"),
        ("OutOfMemoryError: HIP out of memory", {}, "oom"),
        ("RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED", {}, "oom"),
        ("DistBackendError: ncclUnhandledCudaError\nLast error:\nCuda failure 2 'out of memory'", {}, "oom"),
        ("DistBackendError: ncclUnhandledCudaError: Call to CUDA function failed.", {}, "failed"),
        ("RuntimeError: CUBLAS_STATUS_NOT_INITIALIZED", {"device_nearly_full": True}, "oom"),
        ("RuntimeError: CUBLAS_STATUS_NOT_INITIALIZED", {}, "failed"),
        ("RuntimeError: CUDA error: out of memory", {}, "oom"),
        ("RuntimeError: CUDA error: out of memory", {"traceback": "in pin_memory"}, "host_oom"),
        ("RuntimeError: CUDA error: invalid argument", {"traceback": "in pin_memory"}, "host_oom"),
        ("RuntimeError: DefaultCPUAllocator: can't allocate memory", {}, "host_oom"),
        ("OutOfResources: out of resource: shared memory", {}, "failed"),
    ],
)
def test_error_signatures(message, details, status):
    assert classify(Failure(message=message, **details)) == status


def wrapped(error):
    """Gives the error as a script passes it on, with none of its words."""
    try:
        try:
            raise error
        except Exception:
            raise RuntimeError("training failed") from None
    except RuntimeError as wrapper:
        return wrapper


def failure_of(error):
    """Gives the failure as the tuner reads it from a rank's report."""
    return Failure.model_validate_json(describe_failure(Observation({}, error), None).model_dump_json())


@pytest.mark.parametrize(
    ("error", "status"),
    [(torch.OutOfMemoryError("any words"), "oom"), (KnobIgnored("any words"), "invalid"), (ValueError(), "failed")],
)
def test_our_own_errors_are_known_by_their_class(error, status):
    assert classify(failure_of(error)) == classify(failure_of(wrapped(error))) == status


@pytest.mark.parametrize(("peak", "status"), [(1000, "failed"), (1001, "oom")])
def test_the_meters_error_is_known_when_only_its_words_are_passed_on(peak, status):
    observation = Observation({"cap_bytes": 1000, "phase_peak_bytes": {"forward": peak}}, RuntimeError("TorchScript"))
    assert classify(describe_failure(observation, CpuDevice(1000))) == status


@pytest.mark.parametrize("error", [DeviceBusy("GPU 0"), wrapped(DeviceBusy("GPU 0")), RuntimeError("EADDRINUSE")])
def test_a_busy_device_or_port_is_not_the_configs_fault(error):
    with pytest.raises(MachineError):
        classify(failure_of(error))


def test_a_rank_that_is_killed_every_time_counts_the_eighth_time(monkeypatch, tmp_path):
    killed = NodeState([RankState(0, None, -signal.SIGKILL, "forward", b"")], 0, 0, False, False)
    starts = []

    def start(task):
        starts.append(task)
        assert len(starts) <= 8, "it is tried without end"

    slot = Slot([], [], [], 0)
    monkeypatch.setattr(slot, "_start", start)
    monkeypatch.setattr(slot, "_collect", lambda answers, logs: [killed])
    space = make_space(baseline={"optimizer": "adamw_torch"})
    record = slot.run(0, build_trial(space.setup, space.baseline), tmp_path, 60, threading.Event())
    assert (record.status, record.reason, len(starts)) == ("failed", "rank 0 was killed by SIGKILL", 8)


def test_a_rendezvous_port_that_is_really_taken_is_not_the_configs_fault():
    with socket.create_server(("127.0.0.1", 0)) as held, pytest.raises(RuntimeError) as raised:
        torch.distributed.TCPStore("127.0.0.1", held.getsockname()[1], 1, is_master=True)
    with pytest.raises(MachineError, match="failed to listen"):
        classify(Failure(message=str(raised.value)))


def test_a_connection_error_does_not_hide_the_cause():
    def failed(rank, message, at):
        return RankState(rank, RankReport(failure=Failure(message=message, at=at)), 0, None, b"")

    ranks = [failed(0, "RuntimeError: Connection closed by peer", 1), failed(1, "CUDA out of memory", 2)]
    ending = find_failure([NodeState(ranks, 0, 0, False, False)], None)
    assert (ending.status, ending.rank) == ("oom", 1)


def test_a_host_that_others_filled_is_not_at_once_the_configs_fault():
    def ending(held):
        return find_failure([NodeState([RankState(0, None, None, "forward", b"")], 0, held, True, False)], 1000)

    assert ending(900).status == "host_oom"
    with pytest.raises(MachineError):
        ending(100)


def test_a_plain_error_from_inside_ray_is_a_fault_of_the_machine():
    with pytest.raises(ValueError) as raised:
        ray.remote(num_cpus=-1)(lambda: None)  # which starts no Ray
    assert isinstance(_for_the_tuner(raised.value, "ray.log"), MachineLost)
    assert not isinstance(_for_the_tuner(ValueError("ours"), "ray.log"), MachineLost)
