"""Which GPUs Ray and the ranks get to see, on CUDA and on ROCm, and whether the machine has any at all."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path

CUDA = "CUDA_VISIBLE_DEVICES"
HIP = "HIP_VISIBLE_DEVICES"  # on ROCm it wins over CUDA's
_ROCR = "ROCR_VISIBLE_DEVICES"  # ROCm applies it first, so that the other two count within it
# Slurm sets these for each node, so a rank must get its own node's and not the tuner's.
OF_THE_NODE = (_ROCR, "GPU_DEVICE_ORDINAL")
_NO_GPU = ("", "-1")

_NVIDIA, _AMD = "0x10de", "0x1002"
# The starts of the PCI classes of a vendor's cards that can train. AMD's class for plain displays is left out, since
# that is what a laptop has.
_PCI_CLASSES = {_NVIDIA: ("0x0300", "0x0302"), _AMD: ("0x1200",)}
_AMD_INSTINCT_AS_DISPLAY = ("0x738c", "0x7408", "0x740c", "0x740f")  # MI100 to MI250X, which have a display's class


def are_hidden(environment: Mapping[str, str]) -> bool:
    """Tells whether the user has asked for no GPU."""
    return environment.get(CUDA) in _NO_GPU


def showing(ids: Sequence[str]) -> dict[str, str]:
    """Gives the variables that show a process these GPUs and no others."""
    return dict.fromkeys((CUDA, HIP), ",".join(ids))


def for_ray(environment: Mapping[str, str]) -> dict[str, str]:
    """Gives the variables by which Ray finds the GPUs that torch would. On ROCm it reads HIP's alone."""
    if are_hidden(environment):
        return showing([])
    if HIP in environment:
        return {}
    if CUDA in environment and environment[CUDA] != environment.get(_ROCR):  # Slurm sets both to the same list
        return {HIP: environment[CUDA]}
    if _ROCR in environment:
        count = len(_listed(environment[_ROCR]))
        return {HIP: ",".join(map(str, range(count)))}
    return {}


def in_order(ids: Sequence[int | str], environment: Mapping[str, str]) -> list[str]:
    """Orders Ray's ids as the user listed them, or else by number. Ray's own order differs from run to run."""
    names = [str(gpu) for gpu in ids]
    for variable in (HIP, CUDA):
        listed = _listed(environment.get(variable, ""))
        if set(names) <= set(listed):
            return sorted(names, key=listed.index)
    return sorted(names, key=lambda name: (len(name), name))


def are_installed(root: Path = Path("/")) -> bool:
    """Tells whether the machine has a GPU, without asking a driver, which may be what is broken or missing."""
    if any(root.glob("dev/nvidia[0-9]*")):
        return True
    for device in root.glob("sys/bus/pci/devices/*"):
        with contextlib.suppress(OSError):
            vendor, kind, model = ((device / name).read_text().strip() for name in ("vendor", "class", "device"))
            if kind.startswith(_PCI_CLASSES.get(vendor, ())) or (vendor == _AMD and model in _AMD_INSTINCT_AS_DISPLAY):
                return True
    return False


def _listed(text: str) -> list[str]:
    return [gpu for gpu in text.split(",") if gpu]
