"""What to do about a config that does not fit."""

import contextlib

from autotune.search import frontier
from autotune.search.scout import Estimating, leanest
from autotune.spec import fit
from autotune.spec.data import Candidate
from autotune.spec.errors import BadInput
from autotune.spec.estimate import HOLDER_NAMES, Estimate
from autotune.spec.setup import Setup
from autotune.spec.space import Space
from autotune.spec.units import format_size

_USUAL_LORA_RANK = 8


def what_dominates(estimate: Estimate, setup: Setup) -> list[str]:
    if fit.host_load(estimate, setup) > 1:
        return [f"The host needs {format_size(estimate.host_peak_bytes)}. Offload less, or use more nodes."]
    holder = max(estimate.made_of, key=estimate.made_of.__getitem__)
    share = estimate.made_of[holder] / estimate.peak_bytes
    remedies = [remedy for remedy, helps in _remedies(estimate.knobs, setup)[holder].items() if helps]
    lines = [f"The largest part is {HOLDER_NAMES[holder]}: {format_size(estimate.made_of[holder])}, or {share:.0%}."]
    if remedies:
        lines.append(f"That shrinks with: {'; '.join(remedies)}.")
    if holder in ("activations", "logits"):
        lines.append("More GPUs alone do not help, because each holds its own micro batch.")
    return lines + _unsharded(estimate, setup)


def _unsharded(estimate: Estimate, setup: Setup) -> list[str]:
    """Says so where what this stage leaves whole on every device is too much by itself."""
    stage = int(estimate.knobs["zero_stage"])
    whole = ("parameters", "gradients")[: max(0, 3 - stage)]
    size = sum(estimate.made_of.get(holder, 0) for holder in whole)
    room = fit.room_for_tensors(setup) or 0
    if setup.gpus == 1 or not 0 < room < size:
        return []
    return [
        f"zero_stage={stage} does not shard {' or '.join(whole)}. They alone take {format_size(size)} on every "
        f"device, which has room for {format_size(room)} of tensors."
    ]


def _remedies(knobs: Candidate, setup: Setup) -> dict[str, dict[str, object]]:
    stage, has_host = int(knobs["zero_stage"]), not setup.on_cpu
    batch = {"a smaller micro_batch": knobs["micro_batch"] != 1, "a shorter sequence": True}
    offload = {"offload_optimizer=cpu": has_host and knobs.get("offload_optimizer", "none") == "none"}
    return {
        "parameters": {
            "zero_stage=3": stage < 3,
            "a smaller max_reuse_distance": knobs.get("max_reuse_distance"),
            "a smaller prefetch_bucket_size": knobs.get("prefetch_bucket_size"),
            "offload_param=cpu": has_host and knobs.get("offload_param") == "none",
            "more GPUs": stage == 3,
        },
        "gradients": {"zero_stage=2 or 3": stage < 2, **offload, "more GPUs": stage >= 2},
        "optimizer_state": {
            "zero_stage=1 or higher": stage == 0,
            "optimizer=adamw_torch_fused": knobs.get("optimizer") == "adamw_torch",
            **offload,
            "more GPUs": stage > 0,
        },
        "activations": {
            "checkpointing=true": knobs["checkpointing"] is not True,
            "attention=sdpa": knobs.get("attention") == "eager" and "sdpa" in setup.facts.attentions,
            "offload_activations=true": has_host and knobs.get("offload_activations") is False,
            **batch,
        },
        "logits": dict(batch),
        "communication_buffers": {
            "a smaller reduce_bucket_size": True,
            "overlap_comm=false": stage < 3 and knobs.get("overlap_comm"),
            "a smaller prefetch_bucket_size": knobs.get("prefetch_bucket_size"),
        },
        "other": {},
    }


def what_would_fit(
    space: Space, respace: frontier.Respace, estimating: Estimating, global_batch: int | None
) -> list[str]:
    """For a job where nothing in the space fits. `global_batch` is None if it grows with the ranks."""
    setup, lines = space.setup, []

    def fits(**changes: object) -> bool:
        return frontier.fits_with(respace, estimating, **changes)

    wider = frontier.changed_space(respace, space="low_memory", set={})
    is_wider = wider and wider.identity(leanest(wider, 3)) != space.identity(leanest(space, 3))
    if is_wider and fits(space="low_memory", set={}):
        means = "stage 3 and checkpointing" if setup.on_cpu else "stage 3, checkpointing and offload"
        lines.append(f"A wider search should fit, with {means}: --space low_memory, and no --set.")
    counts = [count for count in frontier.gpu_counts(respace, global_batch, setup.card.per_node) if count > setup.gpus]
    if gpus := frontier.fewest_gpus(counts, lambda count: fits(gpus=count)):
        lines.append(f"{gpus} devices should fit.")
    elif counts:
        lines.append(f"More devices do not help: even {counts[-1]} should not fit.")
    if seq_len := frontier.longest_sequence(setup.seq_len, lambda length: fits(seq_len=length)):
        lines += [f"A sequence length of {seq_len} should fit."] * (seq_len < setup.seq_len)
    else:
        lines.append("A shorter sequence does not help.")
    if setup.model and not setup.script and not setup.lora:
        with contextlib.suppress(BadInput):  # PEFT has no default targets for some models
            if fits(lora_rank=_USUAL_LORA_RANK):
                lines.append(f"LoRA should fit, though it trains only adapters: --lora-rank {_USUAL_LORA_RANK}.")
    return lines
