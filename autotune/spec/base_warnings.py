"""The keys of a base config that do not do what their writer thinks."""

from collections.abc import Iterator

from autotune.spec.base_config import FILLED_KEYS
from autotune.spec.data import Config, flatten, get_key
from autotune.spec.deepspeed_keys import LENIENT, REMOVED, STRICT, ZERO, hint
from autotune.spec.knobs import KNOBS
from autotune.spec.optimizer_block import CLIENT_OPTIMIZER

Finding = tuple[str, str]  # a dotted key, and what to say of it

_REMARKS = ("_", "#", "//", "$", "comment")  # JSON has no comments, so people write them as keys
_STAGE_3_ONLY = ("stage3_", "sub_group_size")
_ALLGATHER_DEFAULTS = {"allgather_bucket_size": KNOBS["allgather_bucket_size"].default, "allgather_partitions": True}
_FORMER_NAMES = {"aio.thread_count": "Its name is now intra_op_parallelism."}


def findings(given: Config, config: Config) -> Iterator[Finding]:
    """`config` is `given`, normalized."""
    for key in REMOVED:
        if get_key(given, key) is not None:
            yield key, "DeepSpeed now refuses this key. It is switched off here, so it is left out."
    yield from _unknown_keys(config)
    yield from _unfilled(config)
    yield from _idle_zero_keys(config.get(ZERO, {}))
    if config.get("activation_checkpointing"):
        yield (
            "activation_checkpointing",
            "does nothing unless the model calls deepspeed.checkpointing, and Hugging Face models do not. "
            "The checkpointing knob is what switches it on.",
        )


def _unknown_keys(config: Config) -> Iterator[Finding]:
    for section, known in LENIENT.items():
        for name in config.get(section, {}) if section else config:
            if name not in (*known, CLIENT_OPTIMIZER) and not name.lower().startswith(_REMARKS):
                key = f"{section}.{name}".removeprefix(".")
                advice = _FORMER_NAMES.get(key) or hint(section, name) or ""
                yield key, f"DeepSpeed does not know this key, and ignores it. {advice}".strip()


def _unfilled(config: Config) -> Iterator[Finding]:
    for key, value in flatten(config).items():
        # In some other sections "auto" is a value of DeepSpeed's own.
        is_checked = key in LENIENT[""] or key.startswith((*STRICT, "optimizer.", "scheduler.", "aio."))
        if value == "auto" and is_checked and key not in FILLED_KEYS:
            yield key, 'the Trainer does not fill "auto" here, so DeepSpeed\'s default holds.'


def _idle_zero_keys(zero: Config) -> Iterator[Finding]:
    stage = zero.get("stage") or 0
    optimizer, parameters = (get_key(zero, f"offload_{name}.device", "none") for name in ("optimizer", "param"))
    if stage < 3:
        idle = ["offload_param"] * (parameters in ("cpu", "nvme"))
        idle += [name for name, value in zero.items() if name.startswith(_STAGE_3_ONLY) and value is not False]
        if idle:
            others = f" Nor {'does' if len(idle) == 2 else 'do'} {', '.join(idle[1:])}." * (len(idle) > 1)
            yield f"{ZERO}.{idle[0]}", f"does nothing in stage {stage}, only in stage 3.{others}"
    if stage == 0 and optimizer in ("cpu", "nvme"):
        yield f"{ZERO}.offload_optimizer", "offloads nothing in stage 0. It needs stage 1, 2 or 3."
    if stage in (1, 2) and optimizer == "nvme":
        yield f"{ZERO}.offload_optimizer.device", f"stage {stage} takes nvme for cpu. Only stage 3 writes to NVMe."
    for name, default in _ALLGATHER_DEFAULTS.items():
        if zero.get(name, default) not in (default, "auto"):
            yield f"{ZERO}.{name}", "does nothing in the installed DeepSpeed."
    if "cpu_offload_use_pin_memory" in zero:
        yield f"{ZERO}.cpu_offload_use_pin_memory", "does nothing now. Set pin_memory in the offload section."
