"""Which kernels dry runs assume for linear attention and Mamba layers."""

from autotune.spec.capabilities import Capabilities
from autotune.spec.facts import Hardware, ModelFacts
from autotune.spec.fast_kernels import PACKAGES
from autotune.spec.task import Modelled


def assumed_kernels(
    facts: ModelFacts, hardware: Hardware, capabilities: Capabilities, is_named: bool = False
) -> tuple[list[str], Modelled]:
    """Gives the packages whose kernels the user would train with, and the words that say so.

    `is_named` tells that the user has named the environment which `capabilities` describes as the one to train in.
    """
    if not facts.fast_kernels:
        return [], Modelled()
    if hardware.device == "cpu":
        return [], Modelled(assumed=["torch's fallback for the recurrent layers, whose fast kernels need a GPU"])

    wanted = [package for package in PACKAGES if package in facts.fast_kernels]
    unknown = [kernel for kernel in facts.fast_kernels if kernel not in PACKAGES]
    modelled = Modelled(left_out=[f"the fast kernel {kernel} (torch's fallback is counted)" for kernel in unknown])
    is_at_hand = bool(hardware.versions)  # a GPU that is only named has no libraries
    if is_named or is_at_hand:
        installed = [package for package in wanted if package in capabilities.fast_kernels]
        missing = [package for package in wanted if package not in installed]
        return installed, modelled + _as_installed(installed) + _falling_back(missing)
    return wanted, modelled + _taken_for_granted(wanted)


def _as_installed(packages: list[str]) -> Modelled:
    return Modelled(assumed=[f"the installed kernels of {_listed(packages)}"] if packages else [])


def _falling_back(packages: list[str]) -> Modelled:
    if not packages:
        return Modelled()
    return Modelled(
        assumed=[f"torch's fallback in the place of {_listed(packages)}"],
        notes=[
            "This model's layers fall back on plain torch here, which is slower and needs more memory. "
            f"For their fast kernels, run: pip install {' '.join(packages)}"
        ],
    )


def _taken_for_granted(packages: list[str]) -> Modelled:
    if not packages:
        return Modelled()
    return Modelled(
        assumed=[f"the kernels of {_listed(packages)}"],
        notes=[
            f"Without {_listed(packages)}, this model is slower and needs more memory. "
            "Give --python to model what an environment has installed."
        ],
    )


def _listed(packages: list[str]) -> str:
    *others, last = packages
    return f"{', '.join(others)} and {last}" if others else last
