import contextlib
import json
import math
import os
import signal
import statistics
import subprocess
import sys

import psutil
import pytest
from in_worker import in_worker
from support import NO_COMPILER, TINY, TINY_FACTS, TINY_T5, make_space, ranks_among, wait_until

from autotune.inputs.inputs import Inputs
from autotune.inputs.job import read_job
from autotune.launch.workers import Workers
from autotune.spec.atomic import write_json
from autotune.spec.errors import RunFailed, explain
from autotune.spec.trial import TrialLength
from autotune.tuning.local import probe
from autotune.worker import calls
from autotune.worker.preloading import Preload

ENDLESS = TrialLength(least_timed=10**6, most_timed=10**6)


@pytest.fixture(scope="module")
def record(bench):
    return bench.run({"zero_stage": 1}, length=TrialLength(most_timed=3))


def running_ranks():
    ranks = ranks_among(psutil.Process().children(recursive=True))
    return ranks if len(ranks) == 2 else None


def test_the_probe_counts_the_model(workers):
    def facts(model):
        return probe(workers, Inputs.read(read_job(None, {"model": model})), lambda: None)

    found = facts(TINY)
    of_their_own = {"tensor_splits": found.tensor_splits, "refusals": found.refusals, "modelled": found.modelled}
    assert found == TINY_FACTS.model_copy(update={"vocabulary": 512} | of_their_own)
    assert found.tensor_splits["self_attn.o_proj"] == "row"
    assert list(found.refusals) == ["expert_parallel"]
    assert facts(TINY_T5).parameters - facts(TINY_T5 | {"tie_word_embeddings": True}).parameters == 512 * 64


@pytest.mark.parametrize("infinity", ["Infinity", '{"__float__": "Infinity"}'])
def test_infinity_in_a_model_config_reaches_the_model(workers, tmp_path, infinity):
    (tmp_path / "config.json").write_text(f'{{"model_type": "mamba2", "time_step_limit": [0.0, {infinity}]}}')
    stored = make_space(model=str(tmp_path)).setup.model_dump_json()
    limit = in_worker(workers, "library_readings:model_setting", json.loads(stored)["model"], "time_step_limit")
    assert limit == "[0.0, inf]"


def test_what_a_trial_records(record):
    assert record.status == "ok"
    assert record.tokens_per_s == pytest.approx(4 * 32 / statistics.median(record.update_seconds))
    assert record.tokens_per_s_spread > 0
    assert set(record.phase_peak_bytes) == {"start_up", "forward", "backward", "update"}
    assert record.peak_bytes == record.phase_peak_bytes[record.peak_phase] == max(record.phase_peak_bytes.values())
    assert record.peak_bytes > TINY_FACTS.parameters * (4 + 4 + 12 / 2)
    assert 0 < sum(record.phase_seconds.values()) <= statistics.fmean(record.update_seconds)
    assert record.losses == pytest.approx([math.log(512)] * 5, rel=0.05)
    assert record.host_peak_bytes > 100 << 20
    assert record.versions["deepspeed"] and record.environment["OMP_NUM_THREADS"]


def test_the_limit_is_exact(bench):
    knobs = {"zero_stage": 0, "micro_batch": 2}
    peak = bench.run(knobs, seq_len=256).peak_bytes
    assert bench.run(knobs, seq_len=256, memory=f"{peak}B").status == "ok"
    over = bench.run(knobs, seq_len=256, memory=f"{peak - 1}B")
    assert (over.status, over.peak_bytes, over.peak_phase, over.tokens_per_s) == ("oom", peak, "backward", None)
    assert "out of memory" in over.reason
    assert "OutOfMemoryError" in (bench.folder.path / over.log).read_text()


@pytest.mark.parametrize(("bytes_per_parameter", "phase"), [(2, "start_up"), (14, "update")])
def test_the_phase_that_ran_out_is_named(bench, bytes_per_parameter, phase):
    over = bench.run({"zero_stage": 0}, seq_len=2, memory=f"{TINY_FACTS.parameters * bytes_per_parameter}B")
    assert (over.status, over.peak_phase) == ("oom", phase)


def test_stage_3_never_holds_the_whole_model(bench):
    def first_to_run_out(stage):
        over = bench.run({"zero_stage": stage}, memory=f"{int(TINY_FACTS.parameters * 4 * 0.9)}B")
        return "deepspeed.initialize" if "in initialize\n" in (bench.folder.path / over.log).read_text() else "building"

    assert (first_to_run_out(2), first_to_run_out(3)) == ("building", "deepspeed.initialize")


def test_host_memory_has_its_own_status(bench):
    over = bench.run(host_memory="50MB")
    assert over.status == "host_oom"
    assert "over the limit of 47.68 MiB" in over.reason


def test_a_crash_gives_the_real_error_and_its_log(bench):
    crashed = bench.run(base={"optimizer": {"type": "AdamW", "params": {"lr": -1}}})
    assert (crashed.status, crashed.reason) == ("failed", "ValueError: Invalid learning rate: -1")
    assert "Traceback" in (bench.folder.path / crashed.log).read_text()


def test_the_rank_that_dies_is_blamed_and_the_others_are_stopped(bench):
    bench.start(bench.trial(length=ENDLESS))
    ranks = wait_until(running_ranks)
    ranks[1].send_signal(signal.SIGSEGV)
    crashed = bench.finish()
    assert (crashed.status, crashed.reason) == ("failed", "rank 1 was killed by SIGSEGV")
    assert not ranks[0].is_running()


def test_a_hang_is_a_timeout(bench):
    bench.start(bench.trial(length=ENDLESS), patience=2)
    ranks = wait_until(running_ranks)
    ranks[1].suspend()
    hung = bench.finish()
    assert hung.status == "timeout"
    assert "no progress for 2s" in hung.reason
    assert not any(rank.is_running() for rank in ranks.values())


def test_a_rank_killed_from_outside_is_not_held_against_the_config(bench):
    bench.start(bench.trial(length=TrialLength(least_timed=10)))
    wait_until(running_ranks)[0].kill()
    retried = bench.finish()
    assert retried.status == "ok"
    assert "fault of the machine" in (bench.folder.trial_folder(retried.number) / "rank0.log").read_text()


def test_a_full_disk_is_named_and_is_no_trial(bench):
    folder = bench.folder.trial_folder(bench.next_number)
    folder.mkdir(parents=True)
    (folder / "rank0.log").symlink_to("/dev/full")
    bench.start(bench.trial(length=ENDLESS))
    with pytest.raises(OSError, match="No space left") as raised:
        bench.finish()
    assert explain(raised.value).startswith("The disk is full")
    assert (bench.folder.records()[-1].status, running_ranks()) == ("interrupted", None)


def test_a_full_disk_keeps_the_file_that_was_there(tmp_path):
    write_json(tmp_path / "result.json", "earlier")
    (tmp_path / ".result.json.partial").symlink_to("/dev/full")
    with pytest.raises(OSError, match="No space left") as raised:
        write_json(tmp_path / "result.json", "later")
    assert f"full at {tmp_path / 'result.json'}" in explain(raised.value)
    assert (tmp_path / "result.json").read_text() == '"earlier"\n'


def test_torchrun_repeats_a_trial_without_ray_or_optuna(bench, record, tmp_path):
    for name in ("ray", "optuna"):
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1"]
    trial = bench.folder.trial_folder(record.number) / "trial.json"
    command = [*launcher, "-m", "autotune.training.rank", trial]
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | NO_COMPILER, capture_output=True, text=True, check=True
    )
    report = json.loads(done.stdout.splitlines()[-1])
    assert report["live"] == record.live
    assert report["losses"] == pytest.approx(record.losses, rel=0.05)
    assert report["losses"] != record.losses  # this is rank 0 alone, and rank 1 has other batches


def test_only_a_stale_build_lock_is_removed(workers, tmp_path):
    lock = tmp_path / "lock"
    with lock.open("w"):
        in_worker(workers, "autotune.training.compat.ops:remove_if_stale", str(lock))
        assert lock.exists()
    in_worker(workers, "autotune.training.compat.ops:remove_if_stale", str(lock))
    assert not lock.exists()


def test_a_library_that_cannot_be_imported_gives_its_own_error(tmp_path):
    (tmp_path / "torch.py").write_text('raise ImportError("libcudnn.so.9: cannot open shared object file")')
    broken = Workers(os.environ | {"PYTHONPATH": str(tmp_path)}, Preload(("autotune.training.preload",)))
    with contextlib.closing(broken), pytest.raises(RunFailed, match=r"ImportError: libcudnn\.so\.9"):
        broken.start(calls.DESCRIBE_HARDWARE, None).answer()
