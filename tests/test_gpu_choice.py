"""Which GPUs, and which variables, ranks get. There are no GPUs here, but Ray hands out ids all the same."""

import contextlib

import pytest
import torch
from ray_cluster import ray_cluster
from support import CPU, GPU, autotune, make_space

from autotune.launch import gpus
from autotune.launch.pool import Pool
from autotune.launch.rank_environment import RankEnvironment
from autotune.launch.sites import Site
from autotune.spec.errors import RunFailed
from autotune.spec.machine_warnings import machine_warnings
from autotune.spec.units import GIB, MIB
from autotune.training.devices import cuda

CUDA, HIP, ROCR = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"


@pytest.mark.parametrize(
    ("ids", "environment", "ordered"),
    [
        ([10, 2, 1], {}, ["1", "2", "10"]),
        (["1", "3"], {CUDA: "3,2,1"}, ["3", "1"]),
        (["GPU-a", "GPU-b"], {CUDA: "GPU-b,GPU-a"}, ["GPU-b", "GPU-a"]),
        (["0", "1"], {HIP: "1,0", CUDA: "0,1"}, ["1", "0"]),
    ],
)
def test_rays_ids_are_put_in_order(ids, environment, ordered):
    assert gpus.in_order(ids, environment) == ordered


@pytest.mark.parametrize(
    ("environment", "for_ray"),
    [
        ({}, {}),
        ({ROCR: "4,5"}, {HIP: "0,1"}),
        ({ROCR: "4,5", CUDA: "4,5"}, {HIP: "0,1"}),  # from Slurm
        ({ROCR: "4,5", CUDA: "1"}, {HIP: "1"}),
        ({CUDA: "2"}, {HIP: "2"}),
        ({HIP: "3", CUDA: "2"}, {}),
        ({CUDA: "-1"}, {CUDA: "", HIP: ""}),
    ],
)
def test_on_rocm_ray_is_shown_what_torch_would_see(environment, for_ray):
    assert gpus.for_ray(environment) == for_ray


def test_what_travels_to_a_clusters_ranks():
    travelling = {"HF_TOKEN": "hush", "HF_HOME": "/hf", "FI_PROVIDER": "efa", "TORCH_EXTENSIONS_DIR": "/ops"}
    ranks = RankEnvironment.of(Site.CLUSTER, "cuda", 4, None, travelling | {"HOME": "/laptop", ROCR: "0"})
    node = {"HOME": "/node", ROCR: "4,5,6", CUDA: "0,1,2", "RAY_AUTH_TOKEN": "rays"}
    ours = {"OMP_NUM_THREADS": "4", "DS_ACCELERATOR": "cuda", CUDA: "1,2", HIP: "1,2"}
    assert ranks.on_node(node, ["1", "2"]) == travelling | {"HOME": "/node", ROCR: "4,5,6"} | ours


def test_a_cluster_that_leaves_the_variable_alone_and_whose_gpus_torch_cannot_use(tmp_path, monkeypatch):
    site = tmp_path / "site"
    site.mkdir()
    (site / "sitecustomize.py").write_text(
        "import os\n"
        "if os.environ.get('DS_ACCELERATOR') == 'cuda':\n"
        f"    print(os.environ['{CUDA}'], os.environ['HF_TOKEN'], file=open('{tmp_path}/seen', 'a'))\n"
    )
    all_gpus = ",".join(map(str, range(12)))
    variables = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1", CUDA: all_gpus, "PYTHONPATH": str(site)}
    with ray_cluster([{"num_cpus": 2, "num_gpus": 12}], variables) as (address, environment, _):
        for name, value in (environment | {"HF_TOKEN": "hush"}).items():
            monkeypatch.setenv(name, value)
        with contextlib.closing(Pool(address, tmp_path / "ray.log")) as pool:
            pool.connect(6, 1, lambda: None)
            with pytest.raises(RunFailed, match=r"There is a GPU, but torch .* cannot use it \(.+\)"):
                pool.reserve(2, lambda: None)
    assert set((tmp_path / "seen").read_text().splitlines()) == {"0,1,2,3,4,5 hush", "6,7,8,9,10,11 hush"}


@pytest.mark.parametrize(
    ("files", "is_installed"),
    [
        ({"dev/nvidiactl": ""}, False),
        ({"dev/nvidia3": ""}, True),
        ({"vendor": "0x10de", "class": "0x030200"}, True),
        ({"vendor": "0x10de", "class": "0x060400"}, False),  # a bridge
        ({"vendor": "0x1002", "class": "0x120000"}, True),
        ({"vendor": "0x1002", "class": "0x038000", "device": "0x740c"}, True),
        ({"vendor": "0x1002", "class": "0x030000"}, False),  # a laptop's display
        ({"vendor": "0x1a03", "class": "0x030000"}, False),  # a server's
    ],
)
def test_a_gpu_is_found_without_its_driver(tmp_path, files, is_installed):
    for name, text in ({"device": "0x0001"} | files).items():
        path = tmp_path / ("" if "/" in name else "sys/bus/pci/devices/0000:17:00.0") / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    assert gpus.are_installed(tmp_path) == is_installed


def test_a_gpu_without_a_driver_is_an_error_and_no_run_on_cpu_ranks(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import pathlib\n"
        "glob = pathlib.Path.glob\n"
        "pathlib.Path.glob = lambda self, text: ['nvidia0'] if text.startswith('dev/nv') else glob(self, text)\n"
    )
    monkeypatch.setenv(CUDA, "NoDevFiles")  # at which Ray finds none, also where there are some
    done = autotune("doctor", cwd=tmp_path, environment={"PYTHONPATH": str(tmp_path), "TMPDIR": str(tmp_path)})
    assert (done.status, "There are GPUs in this machine, but Ray finds none" in done.stderr) == (1, True), done.stderr


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"cores_per_rank": 1.5}, "Cores per rank: 1.5."),
        ({"others_bytes": 3 * GIB}, "Another process holds 3.00 GiB"),
        ({"shared_memory_bytes": 64 * MIB}, "/dev/shm has only 64.00 MiB"),
        ({"torch_cuda_version": "12.8", "nvcc_version": "11.8"}, "CUDA 12.8, and nvcc is 11.8"),
        ({"torch_cuda_version": "12.8", "nvcc_version": None}, "there is no nvcc"),
    ],
)
def test_warnings(changes, words):
    fine = {"cores_per_rank": 2, "others_bytes": 5 * MIB, "shared_memory_bytes": GIB}
    fine |= {"torch_cuda_version": "12.8", "nvcc_version": "12.4"}
    assert machine_warnings(GPU.model_copy(update=fine)) == machine_warnings(CPU) == []
    (warning,) = machine_warnings(GPU.model_copy(update=fine | changes))
    assert words in warning


def test_what_slows_gpus_down_is_among_the_answers_notes():
    notes = " ".join(make_space(GPU.model_copy(update={"cores_per_rank": 1, "others_bytes": GIB})).setup.notes)
    assert ("Cores per rank: 1." in notes, "Another process holds 1.00 GiB" in notes) == (True, True)


def test_nvccs_version_is_read_from_the_toolkit_that_torch_would_use(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").write_text("#!/bin/sh\necho 'Cuda compilation tools, release 11.8, V11.8.89'")
    (tmp_path / "bin/nvcc").chmod(0o755)
    monkeypatch.setattr("torch.utils.cpp_extension.CUDA_HOME", str(tmp_path))
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    assert cuda.toolkit_versions() == {"nvcc_version": "11.8", "torch_cuda_version": "12.8"}
