"""What about a machine makes trials slower, or their results less true, though they can run."""

from autotune.spec.facts import Hardware
from autotune.spec.units import GIB, MIB, format_plain, format_size

_MIN_CORES_PER_RANK = 2  # one feeds the device, and another serves the collectives and the data loader
_MAX_IDLE_BYTES = 512 * MIB  # that a desktop or the driver holds of a GPU which nobody trains on
_MIN_SHARED_MEMORY = GIB  # as NCCL's manual asks of a container; Docker's default is 64 MiB


def machine_warnings(hardware: Hardware) -> list[str]:
    """Gives all that the user should know before trials run here."""
    found = [few_cores(hardware), shared_gpu(hardware), small_shared_memory(hardware), wrong_nvcc(hardware)]
    return [warning for warning in found if warning]


def few_cores(hardware: Hardware) -> str | None:
    """Warns of ranks that wait for a core, as under Slurm's default of one for a task."""
    cores = hardware.cores_per_rank
    if cores is None or cores >= _MIN_CORES_PER_RANK:
        return None
    return (
        f"Cores per rank: {format_plain(cores, 2)}. "
        f"With under {_MIN_CORES_PER_RANK}, ranks wait for the CPU, and speeds hold only "
        "for training that has as few. Under Slurm, ask for more with --cpus-per-gpu."
    )


def shared_gpu(hardware: Hardware) -> str | None:
    """Warns of a GPU on which something else runs."""
    if hardware.others_bytes <= _MAX_IDLE_BYTES:
        return None
    return (
        f"Another process holds {format_size(hardware.others_bytes)} of a GPU, and may make trials slower at any "
        "moment. Choose idle GPUs with CUDA_VISIBLE_DEVICES."
    )


def small_shared_memory(hardware: Hardware) -> str | None:
    """Warns of a /dev/shm that is too small for NCCL and for data loaders."""
    free = hardware.shared_memory_bytes
    if free is None or free >= _MIN_SHARED_MEMORY:
        return None
    return (
        f"/dev/shm has only {format_size(free)} free, and NCCL and data-loader workers fail when it is full. "
        "Give Docker --shm-size=8g, or a pod an emptyDir with `medium: Memory` there."
    )


def wrong_nvcc(hardware: Hardware) -> str | None:
    """Warns of a CUDA toolkit with which DeepSpeed refuses to build its ops."""
    wanted = hardware.torch_cuda_version
    if not wanted or (hardware.nvcc_version or "").partition(".")[0] == wanted.partition(".")[0]:
        return None
    found = f"nvcc is {hardware.nvcc_version}" if hardware.nvcc_version else "there is no nvcc"
    return (
        f"torch was built with CUDA {wanted}, and {found}, so DeepSpeed cannot build its optimizers. "
        f"Set CUDA_HOME to a toolkit {wanted}."
    )
