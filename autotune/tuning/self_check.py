"""The builds and the small trials by which `doctor` tries what a real run does."""

import itertools

from autotune.inputs.inputs import Inputs
from autotune.knobs.build import build_trial
from autotune.knobs.families.offload import OFFLOAD_OPTIMIZER
from autotune.knobs.families.optimizer import FUSED_TORCH_ADAM, OPTIMIZER
from autotune.knobs.families.zero import ZERO_STAGE
from autotune.launch.pool import Pool
from autotune.report.diagnosis import Check
from autotune.report.summary import describe_record
from autotune.spec.data import Candidate, Config
from autotune.spec.facts import Hardware, ModelFacts, Precision
from autotune.spec.optimizer_config import BUILDERS
from autotune.spec.record import Record
from autotune.spec.trial import Trial, TrialLength
from autotune.spec.units import format_size
from autotune.tuning import demo
from autotune.tuning.stored_runner import StoredRunner

JOB: Config = demo.JOB | {"seq_len": 16}  # short, because a CPU without bf16 instructions is very slow in bf16

_FUSED_ADAM = BUILDERS["adam", False]
_CPU_ADAM = BUILDERS["adam", True]
_ONE_TIMED_UPDATE = TrialLength(least_timed=1, most_timed=1, most_accumulation=2)
_BYTES_OF_STATE = 16  # per parameter in fp32: the weight, its gradient and Adam's two moments
_MAX_PEAK_IN_STATES = 10  # the job's activations are small, so a higher reading is of something else


def build_adams(pool: Pool) -> dict[str, Check]:
    """Builds both of DeepSpeed's Adams, and gives how it went by builder. A run can do without them."""
    pool.start_builds([_FUSED_ADAM, _CPU_ADAM], lambda: None)
    checks = {}
    for op, name in {_FUSED_ADAM: "fused Adam", _CPU_ADAM: "the CPU Adam of offload"}.items():
        problem = pool.why_not_built(op, lambda: None)
        checks[op] = Check(name=name, passed=not problem, detail=problem or "it loads")
    return checks


class SmallTrials:
    """Trials of the built-in model, each of which shows that one thing works."""

    def __init__(self, runner: StoredRunner, inputs: Inputs, facts: ModelFacts, hardware: Hardware, ranks: int) -> None:
        self._runner = runner
        self._inputs = inputs
        self._facts = facts
        self._hardware = hardware
        self._ranks = ranks
        self._numbers = itertools.count()

    def run_all(self) -> list[Check]:
        """Gives the checks. If the plainest trial fails, the others would only repeat its error."""
        trial = self._trial("fp32", {ZERO_STAGE.name: 0, OPTIMIZER.name: FUSED_TORCH_ADAM})
        fitting = self._run(trial)
        first = _check("a small trial", fitting, "ok")
        if not first.passed:
            return [first]
        return [first, *self._check_memory(trial, fitting), *self._check_stage_3()]

    def _check_memory(self, trial: Trial, fitting: Record) -> list[Check]:
        if not (fitting.peak_bytes and fitting.cap_bytes and trial.memory_bytes):
            return []
        state = _BYTES_OF_STATE * self._facts.parameters
        is_plausible = state <= fitting.peak_bytes <= _MAX_PEAK_IN_STATES * state
        detail = f"{format_size(fitting.peak_bytes)}, of which the model's state is {format_size(state)}"
        outside_allocator = trial.memory_bytes - fitting.cap_bytes
        tight = self._run(trial.model_copy(update={"memory_bytes": outside_allocator + fitting.peak_bytes // 2}))
        return [
            Check(name="a reading of the peak", passed=is_plausible, detail=detail),
            _check("a forced out-of-memory", tight, "oom"),
        ]

    def _check_stage_3(self) -> list[Check]:
        """Trains as most real runs do, with whichever of DeepSpeed's Adams could be built."""
        precision: Precision = "bf16" if "bf16" in self._hardware.precisions else "fp16"
        broken_ops = self._hardware.broken_ops
        stage_3: Candidate = {ZERO_STAGE.name: 3}
        optimizer = FUSED_TORCH_ADAM if _FUSED_ADAM in broken_ops else "adamw_fused"
        knobs_by_name = {f"stage 3 in {precision}": stage_3 | {OPTIMIZER.name: optimizer}}
        if _CPU_ADAM not in broken_ops:
            offload: Candidate = {OFFLOAD_OPTIMIZER.name: "cpu", OPTIMIZER.name: "adamw_cpu"}
            knobs_by_name["stage 3 with offload"] = stage_3 | offload
        return [_check(name, self._run(self._trial(precision, knobs)), "ok") for name, knobs in knobs_by_name.items()]

    def _trial(self, precision: Precision, knobs: Candidate) -> Trial:
        inputs = self._inputs.changed(precision=precision, baseline=knobs)
        setup = inputs.setup(self._facts, self._hardware, self._ranks, self._hardware.count)
        trial = build_trial(setup, inputs.space(setup).baseline)
        return trial.model_copy(update={"length": _ONE_TIMED_UPDATE})

    def _run(self, trial: Trial) -> Record:
        self._runner.start(next(self._numbers), trial)
        record = None
        while not record:
            record = self._runner.wait(1)
        return record


def _check(name: str, record: Record, expected_status: str) -> Check:
    return Check(name=name, passed=record.status == expected_status, detail=describe_record(record))
