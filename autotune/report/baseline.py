"""What an answer calls its baseline, and how a config differs from it."""

from autotune.inputs.base.base_config import stock_config
from autotune.knobs.families.batch import MICRO_BATCH
from autotune.knobs.families.optimizer import FUSED_TORCH_ADAM, OPTIMIZER
from autotune.knobs.knob import Knob
from autotune.knobs.registry import KNOBS, knobs_in, show_value
from autotune.spec.data import Candidate, Value
from autotune.spec.deepspeed_keys import ACCUMULATION_KEY, MICRO_BATCH_KEY
from autotune.spec.setup import Setup

STOCK = "the stock ZeRO-3 config"
THE_USERS = "your config"


def baseline_name(setup: Setup | None, knobs: Candidate) -> str:
    """Names the baseline that has these knobs. It is the stock config only if the user has changed nothing."""
    if not setup or not setup.base_is_stock or setup.script:
        return THE_USERS
    # A job's own micro batch and parallel sizes are written into its setup, so they are taken out again.
    base = setup.base | {MICRO_BATCH_KEY: stock_config()[MICRO_BATCH_KEY]}
    stock = setup.model_copy(update={"base": base, "layout": {}})
    is_stock = all(_is_stock_value(knob, knobs[knob.name], stock) for knob in knobs_in(knobs))
    return STOCK if is_stock else THE_USERS


def _is_stock_value(knob: Knob, value: Value, stock: Setup) -> bool:
    if knob is OPTIMIZER and value == FUSED_TORCH_ADAM:
        # It takes the place of DeepSpeed's Adam where that is not built.
        return stock.on_cpu or OPTIMIZER.why_not(str(knob.base_value(stock)), stock) is not None
    return value == knob.base_value(stock)


def describe_changes(knobs: Candidate, before: Candidate, setup: Setup) -> list[str]:
    """Gives a line for each setting that differs. One that newly applies, and is off, is no change."""
    lines = []
    for name, value in knobs.items():
        title = KNOBS[name].title if name in KNOBS else name
        if name not in before:
            if not _is_off(name, value):
                lines.append(f"{title}: {show_value(value)}")
        elif value != before[name]:
            lines.append(f"{title}: {show_value(before[name])} -> {show_value(value)}")
        if name == MICRO_BATCH.name:
            lines += _change_of_accumulation(knobs, before, setup)
    return lines


def _is_off(name: str, value: Value) -> bool:
    if value is False:
        return True
    return name in KNOBS and value == KNOBS[name].off_value


def _change_of_accumulation(knobs: Candidate, before: Candidate, setup: Setup) -> list[str]:
    old, new = _accumulation(before, setup), _accumulation(knobs, setup)
    if old == new:
        return []
    return [f"{ACCUMULATION_KEY}: {old} -> {new}, so the global batch stays {setup.global_batch}"]


def _accumulation(knobs: Candidate, setup: Setup) -> int:
    return setup.dims_of(knobs).accumulation(setup.global_batch, MICRO_BATCH.of(knobs))
