"""Which ops are built before the first trial on GPUs. The dry runs are real, and the pool is a stand-in."""

import pytest
from support import GPU, SHALLOW, make_space

from autotune.launch.estimator import Estimator
from autotune.spec.estimate import NoEstimate
from autotune.tuning.building import Builds

FUSED, CPU_ADAM = "FusedAdamBuilder", "CPUAdamBuilder"
JOB = {"model": SHALLOW, "baseline": {"optimizer": "adamw_fused"}}


class GpuPool:
    """It notes the builds that are started, which end once they have been asked about `looks` times."""

    free_cores = 1

    def __init__(self, built=(), broken=(), looks=0):
        self.built, self.broken, self.looks = built, broken, looks
        self.started, self.started_before_any_wait = [], None

    def built_ops(self, ops, check):
        return [op for op in ops if op in self.built]

    def start_builds(self, ops, check):
        self.started += ops

    def is_building(self, check):
        self.looks -= 1
        return self.looks >= 0

    def why_not_built(self, op, check):
        self.started_before_any_wait = self.started_before_any_wait or list(self.started)
        return "no nvcc" if op in self.broken else None


@pytest.fixture
def prepare(workers):
    def prepared(pool, estimating=None, **job):
        """Gives the broken ops, the candidates that were dry-run, and what the user was told."""
        dry_run, said = [], []

        def noting(setup, candidate):
            dry_run.append(candidate)
            return (estimating or Estimator(workers))(setup, candidate)

        space = make_space(GPU, **JOB | job)
        builds = Builds(pool, said.append, lambda: None)
        builds.begin(space)
        return builds.finish(space, noting), dry_run, said

    return prepared


def test_ops_that_are_built_already_wait_for_no_dry_run(prepare):
    pool = GpuPool(built=[FUSED, CPU_ADAM], broken=[CPU_ADAM])
    assert prepare(pool) == ([CPU_ADAM], [], [])


def test_the_cpu_adam_is_left_where_the_job_fits_without_it_and_dry_runs_fill_the_time(prepare):
    pool = GpuPool(looks=2)
    broken, dry_run, said = prepare(pool)
    assert (pool.started, broken, len(said)) == ([FUSED], [], 1)
    assert len(dry_run) == 1 + 2


def test_both_adams_are_built_side_by_side_where_only_offload_may_fit(prepare):
    pool = GpuPool()
    prepare(pool, memory="1MiB")
    assert pool.started_before_any_wait == [FUSED, CPU_ADAM]


def test_the_cpu_adam_is_built_where_no_dry_run_can_tell(prepare):
    pool = GpuPool(built=[FUSED], broken=[CPU_ADAM])
    broken, _, _ = prepare(pool, lambda *_: NoEstimate("it has a kernel of its own"))
    assert broken == [CPU_ADAM]


def test_one_broken_adam_has_the_other_tried(prepare):
    broken, _, _ = prepare(GpuPool(broken=[FUSED, CPU_ADAM]))
    assert broken == [FUSED, CPU_ADAM]


def test_a_job_without_offload_never_builds_its_adam(prepare):
    pool = GpuPool(built=[FUSED])
    assert prepare(pool, set={"offload_optimizer": "none"}) == ([], [], [])
    assert pool.started == [FUSED]


def test_a_real_pool_builds_the_baselines_op_and_then_finds_it_built(bench):
    space = bench.space({"optimizer": "adamw_fused"}, model=SHALLOW, space={"knobs": {}})
    builds = Builds(bench.pool, print, lambda: None)
    builds.begin(space)
    assert builds.finish(space, bench.estimator) == []
    assert bench.pool.built_ops([FUSED, "FusedLionBuilder"], lambda: None) == [FUSED]
    assert not bench.pool.is_building(lambda: None)
