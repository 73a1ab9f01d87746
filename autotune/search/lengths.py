"""How long each kind of launch trains, and how many seconds that should take."""

import statistics

from autotune.knobs.build import build_trial
from autotune.knobs.families.compile import COMPILE
from autotune.spec.data import get_key
from autotune.spec.deepspeed_keys import ZERO
from autotune.spec.record import Record
from autotune.spec.setup import Setup
from autotune.spec.trial import NORM_KEY, Trial, TrialLength

SHORT_ACCUMULATION = 3  # a first micro step, an ordinary one, and the boundary step
# Longer timing would only refine what differs more from one launch to the next.
SHORT = TrialLength(least_timed=2, ample_seconds=2.0, most_accumulation=SHORT_ACCUMULATION)
CHECKED_UPDATES = 4  # enough for the loss to fall
_BOUNDED_ACCUMULATION = 16  # memory repeats itself from the second micro step, so more would show nothing new
_CHEAP = 1.25  # whole updates are timed if they make a launch at most this much longer
_LONG_UPDATE_SECONDS = 20  # beside this, what the allocator still asks for in the second update takes no time
_COMPILING_AGAIN = 0.5  # of the first time: the kernels are cached, and the tracing is not
_GATHERING_IN_START_UPS = 0.5  # gathering stage 3's weights moves about half as much as making them


def fit_trial(setup: Setup, found: Record, allowance: float) -> Trial:
    """Makes the launch that tests a fit: at the real accumulation count, if that trains within `allowance` seconds."""
    whole = _confirming(setup, found, most_accumulation=None, gathers_weights=True)
    seconds = _training_seconds(whole, found)
    if seconds <= allowance:
        return whole
    affordable = min(_BOUNDED_ACCUMULATION, int(whole.accumulation * allowance / seconds))
    return _confirming(setup, found, most_accumulation=max(SHORT_ACCUMULATION, affordable), gathers_weights=True)


def timing_trial(setup: Setup, found: Record) -> Trial:
    """Makes a launch that is only timed. It has whole updates where those cost little more than short ones."""
    short, whole = _confirming(setup, found), _confirming(setup, found, most_accumulation=None)
    return whole if seconds_for(whole, found) <= _CHEAP * seconds_for(short, found) else short


def with_check(trial: Trial) -> Trial | None:
    """Gives the launch with a same-model check as its first updates, or None if it cannot carry one."""
    # One ordinary update follows in the warm-up, for the peak.
    length = trial.length.model_copy(update={"checked_updates": CHECKED_UPDATES, "warm_up": CHECKED_UPDATES + 1})
    checking = trial.model_copy(update={"length": length})
    keeps_the_config = get_key(trial.ds_config, f"{ZERO}.{NORM_KEY}", True)
    can_accumulate = checking.check_accumulation <= trial.accumulation_run
    return checking if keeps_the_config and can_accumulate and not trial.script else None


def with_short_warm_up(trial: Trial, like: Record, slowdown: float = 1.0) -> Trial:
    """Times the second update, if updates are long and nothing else needs it."""
    is_metered = trial.device == "cpu"
    compiles_again = COMPILE.is_on(trial.knobs)
    must_time_the_same_batches = trial.script and trial.script.survey.lengths_vary
    if is_metered or compiles_again or must_time_the_same_batches:
        return trial
    if slowdown * _update_seconds(like, trial.accumulation_run, trial) < _LONG_UPDATE_SECONDS:
        return trial
    return trial.model_copy(update={"length": trial.length.model_copy(update={"warm_up": 1})})


def seconds_for(trial: Trial, like: Record, slowdown: float = 1.0) -> float:
    """Predicts a launch's duration from one that trained. Its updates take `slowdown` times as long."""
    start_up = like.seconds - like.training_seconds
    its_update = _update_seconds(like, like.accumulation_run or 1, like)
    # A first update loads kernels, and may compile.
    slow_warm_up = max(0, like.training_seconds - (SHORT.warm_up + len(like.update_seconds)) * its_update)
    if COMPILE.is_on(trial.knobs) and trial.knobs == like.knobs:
        slow_warm_up *= _COMPILING_AGAIN
    gathers = trial.length.gathers_weights and trial.zero_stage == 3
    training = _training_seconds(trial, like, slowdown)
    return start_up * (1 + _GATHERING_IN_START_UPS * gathers) + slow_warm_up + training


def _confirming(setup: Setup, found: Record, **changes: object) -> Trial:
    length = SHORT.model_copy(update=changes)
    return with_short_warm_up(build_trial(setup, found.knobs, length, purpose="confirm"), found)


def _update_seconds(like: Record, micro_steps: int, of: Trial | Record) -> float:
    """Gives the time of an update that has only some of the micro steps of `of`, and is as fast as `like`."""
    whole, optimizer = statistics.median(like.update_seconds or [0]), like.step_seconds.get("update", 0)
    return optimizer + (whole - optimizer) * micro_steps / (of.accumulation or 1)


def _training_seconds(trial: Trial, like: Record, slowdown: float = 1.0) -> float:
    length = trial.length
    update = slowdown * _update_seconds(like, trial.accumulation_run, trial)
    checked = slowdown * _update_seconds(like, trial.check_accumulation, trial)
    timed = next(count for count in range(length.most_timed + 1) if length.is_enough([update] * count, count * update))
    return length.checked_updates * checked + (length.warm_up - length.checked_updates + timed) * update
