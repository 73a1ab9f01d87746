"""A prediction's figures for the host, in words."""

from autotune.knobs.families.zero import ZERO_STAGE
from autotune.report.summary import phase_name
from autotune.spec.estimate import CATEGORY_NAMES, COPIES_FOR_SAVING, PINNED_PADDING, Saver
from autotune.spec.prediction import Prediction
from autotune.spec.setup import Setup
from autotune.spec.units import format_size

_HOLDERS = {
    "optimizer_state": "offloaded optimizer state",
    "gradients": "offloaded gradients",
    "parameters": "parameters and their staging buffers",
    "activations": "offloaded checkpoints of activations",
    PINNED_PADDING: "padding of pinned buffers to powers of two",
    COPIES_FOR_SAVING: "copies for saving",
}
_HOLDERS_ON_CPU = {category: name for category, name in CATEGORY_NAMES.items() if category != "other"}
_HOLDERS_ON_CPU[COPIES_FOR_SAVING] = _HOLDERS[COPIES_FOR_SAVING]
_SAVERS: dict[Saver, str] = {
    "trainer": "as the Trainer saves",
    "accelerate": "as Accelerate's get_state_dict and save_state do it",
    "deepspeed": "as DeepSpeed's save_16bit_model and save_checkpoint do it",
}
_MIN_SHARE_SHOWN = 0.001  # of the peak
_NOT_COUNTED = "not counted: the processes themselves, their data, and the page cache of files, which a cgroup counts"


def host_lines(prediction: Prediction, setup: Setup) -> list[str]:
    """Gives what the host needs, and where each figure comes from."""
    peak = f"host: {format_size(prediction.host_peak_bytes)} of tensors per node"
    limit = f", limit {format_size(setup.host_memory_bytes)}" if setup.host_memory_bytes else ""
    if not prediction.host_peak_phase:  # an earlier release stored it
        return [f"{peak}{limit}", "not counted: saving a checkpoint, and the processes themselves"]
    lines = [
        f"{peak} in {phase_name(prediction.host_peak_phase)}{limit}",
        _by_rank(prediction, setup),
        *_made_of(prediction, setup),
        _by_phase(prediction),
        *_save(prediction, setup),
        _NOT_COUNTED,
        _loading(prediction, setup),
    ]
    return [line for line in lines if line]


def _by_rank(prediction: Prediction, setup: Setup) -> str | None:
    if prediction.host_other_rank_bytes is None:
        return None
    first, other = format_size(prediction.host_first_rank_bytes or 0), format_size(prediction.host_other_rank_bytes)
    if first == other:
        return f"{setup.ranks_per_node} ranks on a node hold {first} each"
    others = "the other rank" if setup.ranks_per_node == 2 else f"each of the other {setup.ranks_per_node - 1}"
    return f"rank 0 holds {first}, and {others} on its node {other}"


def _made_of(prediction: Prediction, setup: Setup) -> list[str]:
    names = _HOLDERS_ON_CPU if setup.on_cpu else _HOLDERS
    parts = {name: prediction.host_made_of.get(category, 0) for category, name in names.items()}
    parts["the rest"] = prediction.host_peak_bytes - sum(parts.values())
    shown = [(name, size) for name, size in parts.items() if size > _MIN_SHARE_SHOWN * prediction.host_peak_bytes]
    return [f"{name}: {format_size(size)}" for name, size in sorted(shown, key=lambda part: -part[1])]


def _by_phase(prediction: Prediction) -> str:
    peaks = [f"{phase_name(phase)} {format_size(peak)}" for phase, peak in prediction.host_phase_peak_bytes.items()]
    return f"by phase: {', '.join(peaks)}"


def _save(prediction: Prediction, setup: Setup) -> list[str]:
    steps = prediction.host_save_peak_bytes
    if prediction.save_failure:
        return [f"the save could not be dry-run to its end, and may need more: {prediction.save_failure}"]
    if not prediction.saver or not steps:
        return []
    lines = [
        f"the save, {_SAVERS[prediction.saver]}: {format_size(steps['weights'])} for the weights"
        f"{_who_copies(prediction)}, then {format_size(steps['checkpoint'])} for DeepSpeed's checkpoint"
    ]
    if setup.on_cpu and prediction.phase_peak_bytes["save"] > prediction.peak_bytes:
        lines.append("on CPU ranks the save counts against the host's limit, and not against a rank's")
    return lines


def _who_copies(prediction: Prediction) -> str:
    is_split = any(prediction.knobs.get(name, 1) != 1 for name in ("tensor_parallel", "expert_parallel"))
    if prediction.saver == "deepspeed" or is_split or ZERO_STAGE.of(prediction.knobs) == 3:
        return ""
    return ", which every rank copies whole"


def _loading(prediction: Prediction, setup: Setup) -> str | None:
    """Our loop builds the model on the device, and `from_pretrained` on the host, unless it shards or quantizes it."""
    is_quantized = setup.model.get("quantization_config") or (setup.task and setup.task.quantize)
    if setup.on_cpu or setup.script or setup.factory or is_quantized or ZERO_STAGE.of(prediction.knobs) == 3:
        return None
    weights = setup.facts.parameters * setup.value_bytes
    return (
        f"nor the model while it loads: without a device_map, from_pretrained may hold its {format_size(weights)} "
        f"in every rank, {format_size(weights * setup.ranks_per_node)} per node, before anything is offloaded"
    )
