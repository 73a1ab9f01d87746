"""How many cores a running trial holds. Dry runs may have the rest."""

from autotune.knobs.families.compile import COMPILE
from autotune.spec.data import get_key
from autotune.spec.deepspeed_keys import ZERO
from autotune.spec.trial import Trial

_CORES_TO_DRIVE_A_GPU = 4  # for the rank's own thread, autograd's, NCCL's and the loading of data
_OFFLOADS = ("offload_optimizer", "offload_param")


def cores_held(trial: Trial, reserved_cores: int, ranks: int) -> int:
    """Gives how many of a machine's reserved cores the trial's `ranks` on it need, for their timings to hold."""
    is_offloaded = any(get_key(trial.ds_config, f"{ZERO}.{key}.device", "none") != "none" for key in _OFFLOADS)
    if trial.device == "cpu" or is_offloaded or COMPILE.is_on(trial.knobs):
        return reserved_cores
    return min(reserved_cores, ranks * _CORES_TO_DRIVE_A_GPU)
