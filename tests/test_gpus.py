import json
import re

import pytest
from support import GPU, ROOT, TINY, make_space

import autotune as api
from autotune.inputs.job import job_content, parse_job, read_job
from autotune.inputs.sweep import read_sweep
from autotune.inputs.transport import unpack_job
from autotune.predict.gpu_names import split_names
from autotune.predict.gpus import GPUS, parse_gpu, spec_of, split_count, stand_in_for
from autotune.spec.units import GIB

CARD = {"name": "Mine", "memory": "12GiB", "tflops": 100, "memory_gb_per_s": 500}
AS_DRIVERS_PRINT_THEM = {
    "NVIDIA B300 SXM6 AC": "B300",
    "NVIDIA B200": "B200",
    "NVIDIA GH200 480GB": "GH200",
    "NVIDIA GH200 120GB": "GH200",
    "NVIDIA GH200 144G HBM3e": "GH200-144GB",
    "NVIDIA H200": "H200",
    "NVIDIA H200 NVL": "H200-NVL",
    "NVIDIA H100 80GB HBM3": "H100-80GB",
    "NVIDIA H100 NVL": "H100-NVL",
    "NVIDIA H100 PCIe": "H100-PCIe",
    "NVIDIA H800": "H800",
    "NVIDIA H800 PCIe": "H800-PCIe",
    "NVIDIA H20": "H20",
    "NVIDIA H20-3e": "H20-3e",
    "NVIDIA A100-SXM4-80GB": "A100-80GB",
    "NVIDIA A100-SXM4-40GB": "A100-40GB",
    "NVIDIA A100 80GB PCIe": "A100-PCIe-80GB",
    "NVIDIA A100-PCIE-40GB": "A100-PCIe-40GB",
    "NVIDIA A800-SXM4-80GB": "A800-80GB",
    "NVIDIA A800 40GB Active": "A800-PCIe-40GB",
    "NVIDIA L40S": "L40S",
    "NVIDIA L40": "L40",
    "NVIDIA L20": "L20",
    "NVIDIA A10": "A10",
    "NVIDIA A10G": "A10G",
    "Tesla V100-SXM2-32GB": "V100-32GB",
    "Tesla V100-PCIE-16GB": "V100-PCIe-16GB",
    "Tesla V100S-PCIE-32GB": "V100S",
    "Tesla T4": "T4",
    "NVIDIA RTX PRO 6000 Blackwell Workstation Edition": "RTX-PRO-6000",
    "NVIDIA RTX PRO 6000 Blackwell Server Edition": "RTX-PRO-6000-Server",
    "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition": "RTX-PRO-6000-Max-Q",
    "NVIDIA RTX 6000 Ada Generation": "RTX-6000-Ada",
    "NVIDIA RTX A6000": "RTX-A6000",
    "NVIDIA GeForce RTX 5090": "RTX-5090",
    "NVIDIA GeForce RTX 4090": "RTX-4090",
    "NVIDIA GeForce RTX 4090 D": "RTX-4090-D",
    "NVIDIA GeForce RTX 3080 Ti": "RTX-3080-Ti",
    "AMD Instinct MI300X": "MI300X",
}
AS_PEOPLE_WRITE_THEM = {
    "a100-80gb": "A100-80GB",
    "A100 40GB": "A100-40GB",
    "A100_80G": "A100-80GB",
    "A100 (80 GB)": "A100-80GB",
    "A800": "A800-80GB",
    "H100": "H100-80GB",
    "h100-sxm": "H100-80GB",
    "H100 SXM5": "H100-80GB",
    "H100 PCI-E": "H100-PCIe",
    "nvidia-h100-mega-80gb": "H100-80GB",
    "NVIDIA® H100 Tensor Core GPU": "H100-80GB",
    "H20 141GB": "H20-3e",
    "GH200-96GB": "GH200",
    "nvidia-tesla-t4": "T4",
    "L40 S": "L40S",
    "A6000": "RTX-A6000",
    "Quadro RTX A6000": "RTX-A6000",
    "RTX6000Ada": "RTX-6000-Ada",
    "rtxpro6000": "RTX-PRO-6000",
    "rtx4090": "RTX-4090",
    "3080ti": "RTX-3080-Ti",
    "ASUS ROG GeForce RTX 3090 OC Edition": "RTX-3090",
}
AS_CLOUDS_PRINT_THEM = {
    "RTX PRO Server 6000": "RTX-PRO-6000-Server",
    "nvidia-h200-141gb": "H200",
    "nvidia-l4-vws": "L4",
    "H100!": "H100-80GB",
    "H100-MEGA": "H100-80GB",
    "A100-80GB-SXM": "A100-80GB",
    "H100_NVL": "H100-NVL",
    "RTX_6000Ada": "RTX-6000-Ada",
    "RTX_PRO_6000_WS": "RTX-PRO-6000",
    "RTX PRO 6000 S": "RTX-PRO-6000-Server",
    "RTX PRO 6000 WK": "RTX-PRO-6000",
    "AMD Instinct MI300X OAM": "MI300X",
}
# It ignored all words without digits, and all punctuation.
AS_THE_FIRST_RELEASE_READ_THEM = {
    "A100 80GB NVLink": "A100-80GB",
    "A100 80GB server": "A100-80GB",
    "A100 80GB (NVIDIA A100-SXM4-80GB)": "A100-80GB",
    "A100, 80GB": "A100-80GB",
    "H100 GPU": "H100-80GB",
    "H100, SXM": "H100-80GB",
    "H100 on a node at AWS": "H100-80GB",
    "H100 PCIe (Lambda)": "H100-PCIe",
    "T4 Colab Pro": "T4",
    "Tesla V100-DGXS-32GB": "V100-32GB",
    "RTX 4090 Ventus": "RTX-4090",
}
OTHER_CARDS = [
    "NVIDIA GeForce RTX 4090 Laptop GPU",
    "Mobile RTX 4090",
    "NVIDIA GeForce RTX 4080 SUPER",
    "NVIDIA GeForce RTX 5090 D",
    "RTX 3080 12GB",
    "Quadro RTX 6000",
    "NVIDIA A100-SXM4-80GB MIG 3g.40gb",
    "NVIDIA A40-24Q",
    "NVIDIA H800 NVL",
    "NVIDIA GB200",
    "NVIDIA T4G",
    "H100 94GB",
    "H100 NLV",
    "H100 PCE",
    "H100 CNX",
    "NCads H100",
    "RTX 4090 M",
    "RTX 4090 Ti",
    "Intel Arc Pro A40",
    "RTX PRO 6000 Ada",
    "A6000 Ada",
    "H100,H100-PCIe",
]


def present(name, **fields):
    return GPU.model_copy(update={"name": name, "free_bytes": None} | fields)


def test_names_mean_their_cards():
    names = AS_DRIVERS_PRINT_THEM | AS_PEOPLE_WRITE_THEM | AS_CLOUDS_PRINT_THEM | {name: name for name in GPUS}
    assert {given: parse_gpu(given).name for given in names} == names
    assert {split_count(given)[1] for given in names} == {None}


def test_a_name_that_the_first_release_read_rightly_still_means_its_card():
    jobs = {given: parse_job({"gpu": given}) for given in AS_THE_FIRST_RELEASE_READ_THEM}
    assert {given: job.gpu.name for given, job in jobs.items()} == AS_THE_FIRST_RELEASE_READ_THEM
    assert {job.gpus for job in jobs.values()} == {None}


def test_a_comma_parts_cards_but_not_a_card_from_its_size():
    assert split_names("8xA100, 80GB,H100,H100,Z900,TPU,") == ["8xA100, 80GB", "H100", "H100", "Z900", "TPU"]


def test_a_gpu_that_is_present_is_recognised():
    assert {name: spec_of(present(name)).name for name in AS_DRIVERS_PRINT_THEM} == AS_DRIVERS_PRINT_THEM
    assert {stand_in_for(present(name)) for name in AS_DRIVERS_PRINT_THEM} == {None}


@pytest.mark.parametrize("name", OTHER_CARDS)
def test_a_name_is_never_taken_for_another_card(name):
    with pytest.raises(api.BadInput, match="is not a known GPU"):
        parse_gpu(name)
    assert spec_of(present(name)).name == name


def test_free_memory_tells_cards_of_one_name_apart():
    assert spec_of(present("NVIDIA A100", free_bytes=78 * GIB)).name == "A100-80GB"
    assert spec_of(present("NVIDIA A100", free_bytes=39 * GIB)).name == "A100-40GB"
    larger = spec_of(present("NVIDIA H100", free_bytes=93 * GIB))
    assert (larger.name, larger.memory) == ("NVIDIA H100", 93 * GIB)


@pytest.mark.parametrize(
    ("name", "stand_in"), [("NVIDIA GeForce RTX 4090 Laptop GPU", "RTX-4090"), ("Next Year's GPU", "A100-80GB")]
)
def test_the_setup_says_whose_rates_an_unknown_card_gets(name, stand_in):
    setup = make_space(present(name, capability=8.9)).setup
    assert (setup.card.name, setup.card.tflops, setup.card.capability) == (name, GPUS[stand_in].tflops, 8.9)
    (note,) = [note for note in setup.notes if name in note]
    assert stand_in in note


def test_a_known_or_a_described_card_needs_no_note():
    known = make_space(present("NVIDIA H20")).setup
    described = make_space(present("Mine"), gpu=CARD).setup
    assert (known.card.name, described.card.tflops) == ("H20", 100)
    assert not [note for note in known.notes + described.notes if "known GPU" in note]


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ("A100", "A100-80GB or A100-40GB"),
        ("4xA100 PCIe", "A100-PCIe-80GB or A100-PCIe-40GB"),
        ("Z900", "Choose from: B300"),
        ("RTX 5080", "'RTX 5080' is not a known GPU"),
        ("RTX 6000", "RTX-6000-Ada"),
        ("H100 MIG 1g.10gb", "A MIG slice"),
        ("0xH100", "counts 0 GPUs"),
        ("H100:99999999", "counts 99999999 GPUs"),
        ("8x", "not a known GPU"),
        ("", "is empty"),
        (CARD | {"memory": 12}, "12GiB"),
        (CARD | {"tflop": 1}, "'tflops'"),
        (CARD | {"matmul_tflops": 0}, "matmul_tflops"),
    ],
)
def test_bad_cards(given, complaint):
    with pytest.raises(api.BadInput, match=f"gpu: .*{complaint}"):
        parse_job({"gpu": given})


def test_a_count_in_the_name_sets_the_gpus():
    eight_h100 = ["8xH100", "8x H100", "8 x H100", "8\u00d7H100", "H100x8", "H100 X 8", "H100:8", "gpu_8x_h100_sxm5"]
    expected = dict.fromkeys(eight_h100, ("H100-80GB", 8)) | {
        "3090x2": ("RTX-3090", 2),
        "2x3090": ("RTX-3090", 2),
        "4x RTX 4090": ("RTX-4090", 4),
        "RTX 4090x4": ("RTX-4090", 4),
        "MI300Xx8": ("MI300X", 8),
        "8xMI300X": ("MI300X", 8),
        "MI300X 192": ("MI300X", None),
        "gpu:a100_80g:8": ("A100-80GB", 8),
    }
    jobs = {given: parse_job({"gpu": given}) for given in expected}
    assert {given: (job.gpu.name, job.gpus) for given, job in jobs.items()} == expected
    assert split_count("a100:8") == ("a100", 8)


def test_a_count_must_agree_with_gpus(tmp_path):
    assert parse_job({"gpu": "8xH100", "gpus": "8"}).gpus == 8
    with pytest.raises(api.BadInput, match=r"'8xH100' asks for 8, but gpus is 4\. Leave gpus out"):
        api.estimate(model=TINY, gpu="8xH100", gpus=4)
    (tmp_path / "job.yaml").write_text("gpus: 4\ngpu: H100:8\n")
    with pytest.raises(api.BadInput, match=r"job\.yaml, line 2: gpu: 'H100:8' asks for 8"):
        read_job(tmp_path / "job.yaml", {})


def test_a_count_is_laid_over_and_sent_like_gpus(tmp_path):
    (tmp_path / "job.yaml").write_text("gpu: 4xGH200\n")
    job = read_job(tmp_path / "job.yaml", {})
    assert parse_job(json.loads(json.dumps(job_content(job)))) == job
    assert (job.gpus, job.gpu.per_node) == (4, 4)
    assert read_job(tmp_path / "job.yaml", {"gpus": "16"}).gpus == 16
    assert read_job(tmp_path / "job.yaml", {"gpu": "2xL40"}).gpus == 2


def test_a_count_reaches_sweeps_and_the_service(tmp_path):
    jobs = [{"name": "a"}, {"name": "b", "gpu": "L20:4"}]
    sweep = {"time": "1h", "defaults": {"model": TINY, "gpu": "2xH20"}, "jobs": jobs}
    (tmp_path / "night.yaml").write_text(json.dumps(sweep))
    assert [job["gpus"] for job in read_sweep(str(tmp_path / "night.yaml"), {}).jobs.values()] == [2, 4]
    assert unpack_job({"gpu": "8xH20"}).gpus == 8


def test_the_manual_has_every_cards_figures_and_a_valid_description(tmp_path):
    page = (ROOT / "docs/gpus.md").read_text()
    listed = {name: cells.split("|") for name, cells in re.findall(r"^\| `(\S+)` \|([\d. |]+)\|$", page, re.MULTILINE)}
    assert list(listed) == list(GPUS)
    for name, gpu in GPUS.items():
        links = [gpu.link_gb_per_s, gpu.host_gb_per_s, gpu.network_gb_per_s]
        figures = [round(gpu.memory / GIB, 1), gpu.tflops, gpu.matmul_tflops, gpu.memory_gb_per_s, *links]
        assert [float(cell) if cell.strip() else None for cell in listed[name]] == figures, name
    (tmp_path / "job.yaml").write_text(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    assert read_job(tmp_path / "job.yaml", {}).gpu.memory == 48 * GIB
