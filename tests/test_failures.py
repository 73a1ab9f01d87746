import socket

import pytest
import ray
import torch

from autotune.launch.failures import MachineFault, classify, name_ending
from autotune.launch.node import NodeState, RankState
from autotune.launch.ray_driver import _for_the_tuner
from autotune.spec.errors import MachineLost
from autotune.spec.host import host_cores, host_memory
from autotune.spec.record import Failure, RankReport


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


@pytest.mark.parametrize("message", ["DeviceBusy: GPU 0 is busy", "DistNetworkError: EADDRINUSE"])
def test_a_busy_device_or_port_is_not_the_configs_fault(message):
    with pytest.raises(MachineFault):
        classify(Failure(message=message))


def test_a_rendezvous_port_that_is_really_taken_is_not_the_configs_fault():
    with socket.create_server(("127.0.0.1", 0)) as held, pytest.raises(RuntimeError) as raised:
        torch.distributed.TCPStore("127.0.0.1", held.getsockname()[1], 1, is_master=True)
    with pytest.raises(MachineFault, match="failed to listen"):
        classify(Failure(message=str(raised.value)))


def test_a_connection_error_does_not_hide_the_cause():
    def failed(rank, message, at):
        return RankState(rank, RankReport(failure=Failure(message=message, at=at)), 0, None, b"")

    ranks = [failed(0, "RuntimeError: Connection closed by peer", 1), failed(1, "CUDA out of memory", 2)]
    ending = name_ending([NodeState(ranks, 0, 0, False, False)], None)
    assert (ending.status, ending.rank) == ("oom", 1)


def test_a_containers_limits_count(tmp_path):
    files = {"memory.max": "1000", "memory.current": "700", "memory.stat": "inactive_file 100", "cpu.max": "100 100"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert (host_memory(tmp_path), host_cores(tmp_path)) == ((1000, 400), 1)


def test_a_host_that_others_filled_is_not_at_once_the_configs_fault():
    def ending(held):
        return name_ending([NodeState([RankState(0, None, None, "forward", b"")], 0, held, True, False)], 1000)

    assert ending(900).status == "host_oom"
    with pytest.raises(MachineFault):
        ending(100)


def test_a_plain_error_from_inside_ray_is_a_fault_of_the_machine():
    with pytest.raises(ValueError) as raised:
        ray.remote(num_cpus=-1)(lambda: None)  # which starts no Ray
    assert isinstance(_for_the_tuner(raised.value), MachineLost)
    assert not isinstance(_for_the_tuner(ValueError("ours")), MachineLost)
