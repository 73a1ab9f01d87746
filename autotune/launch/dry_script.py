"""The tuner's handle on a script that has been started for dry runs."""

import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Client, Connection
from pathlib import Path

from autotune.launch.private_ray import make_home
from autotune.launch.workers import Workers
from autotune.spec.data import Config, get_key
from autotune.spec.deepspeed_keys import ACCUMULATION_KEY, MICRO_BATCH_KEY, ZERO
from autotune.spec.dry_run import DryRank, DryRequest
from autotune.spec.dry_script import FIRST_STOP, ScriptNews, ScriptOrder, ScriptStart
from autotune.spec.errors import RunFailed
from autotune.spec.facts import Hardware
from autotune.spec.fast_kernels import PACKAGES
from autotune.spec.trial import Trial
from autotune.spec.workload import Launch
from autotune.worker import calls, processes

_CHECK_SECONDS = 0.05
_MAX_SOCKET_FOLDER_LENGTH = 90  # a socket's whole path may have 104 bytes on a Mac
_SECONDS_TO_PREPARE = 3600  # a first start may download and tokenize
_SECONDS_TO_TRAIN = 600
# What zero.Init reads as a model is built.
_DECIDE_THE_LOADING = ("offload_param", "stage3_param_persistence_threshold", "zero_hpz_partition_size")
_SPLIT_THE_MODEL = ("tensor_parallel", "expert_parallel")


class DryScript:
    """Starts the script in a worker, and orders its survey and its dry runs."""

    def __init__(self, workers: Workers, launch: Launch, hardware: Hardware, gpus: int, fallback: Config) -> None:
        """`fallback` is the config for a script that has none."""
        folder = tempfile.mkdtemp(dir=workers.scratch)
        sockets = folder if len(os.fsencode(folder)) <= _MAX_SOCKET_FOLDER_LENGTH else str(make_home())
        self._start = ScriptStart(
            launch=launch, hardware=hardware, gpus=gpus, fallback_config=fallback, folder=folder, sockets=sockets
        )
        self.log = Path(folder, "script.log")
        # torch and DeepSpeed read some of the command's variables as they load, and no GPU may be used.
        variables = launch.environment | launch.secrets | {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}
        self._worker = workers.start(calls.SERVE_SCRIPT, self._start, variables, self.log, fresh=True)

    def survey(self, check: Callable[[], None]) -> ScriptNews:
        """Gives what the script does when left to itself, and the error that cut that short if there was one."""
        return self._ask(ScriptOrder(request=_request_for_a_survey(self._start)), FIRST_STOP, check)

    def dry_run(self, request: DryRequest, check: Callable[[], None]) -> DryRank:
        """Gives one rank's dry run, or raises `RunFailed`."""
        order = ScriptOrder(request=request, later_stop=_later_stop(request))
        news = ScriptNews()
        if Path(self._start.address(str(order.later_stop))).exists():
            news = self._ask(order, str(order.later_stop), check)
        if not news.rank:  # which may also be because the script had made use of the first candidate's config
            news = self._ask(order, FIRST_STOP, check)
        if not news.rank:
            raise RunFailed(news.error or "the script did not train")
        return news.rank

    def close(self) -> None:
        """Ends the script and all of its forks."""
        self._worker.kill()
        shutil.rmtree(self._start.sockets, ignore_errors=True)

    def _ask(self, order: ScriptOrder, stop: str, check: Callable[[], None]) -> ScriptNews:
        deadline = time.monotonic() + _SECONDS_TO_PREPARE

        def keep_waiting() -> None:
            check()
            if self._worker.ended.is_set():
                self._worker.answer()  # which raises, with its last words
            if time.monotonic() > deadline:
                raise RunFailed("the script took too long")

        pid = None
        with self._connect(stop, keep_waiting) as connection:
            try:
                connection.send_bytes(order.model_dump_json().encode())
                while True:
                    while not connection.poll(_CHECK_SECONDS):
                        keep_waiting()
                    news = ScriptNews.model_validate_json(connection.recv_bytes())
                    if not news.pid:
                        return news
                    pid = news.pid
                    if news.is_prepared:
                        deadline = time.monotonic() + _SECONDS_TO_TRAIN
            except (EOFError, ConnectionError):
                check()  # a scheduler signals all of a job's processes
                return ScriptNews(error="the script's process ended without a word")
            except BaseException:
                if pid:
                    processes.kill_tree(pid)
                raise

    def _connect(self, stop: str, keep_waiting: Callable[[], None]) -> Connection:
        while True:
            try:
                return Client(self._start.address(stop))
            except (FileNotFoundError, ConnectionRefusedError):
                if stop != FIRST_STOP:  # it has gone, and the script can come there again
                    Path(self._start.address(stop)).unlink(missing_ok=True)
                    stop = FIRST_STOP
                keep_waiting()
                time.sleep(_CHECK_SECONDS)


def _later_stop(request: DryRequest) -> str:
    """Gives one name to all requests for which the script does the same until it starts to train."""
    trial = request.trial
    loading = [get_key(trial.ds_config, f"{ZERO}.{key}") for key in _DECIDE_THE_LOADING]
    same = [
        request.model_dump(exclude={"trial", "rank", "miniature"}),
        trial.model_dump(include={"gpus", "memory_bytes", "model"}),
        loading if trial.zero_stage == 3 else None,
        [trial.ds_config.get(key) for key in _SPLIT_THE_MODEL],
        trial.dims.replica,
    ]
    return hashlib.sha256(json.dumps(same).encode()).hexdigest()[:8]


def _request_for_a_survey(start: ScriptStart) -> DryRequest:
    """A survey has no candidate, so this only sets up the device, with the shortcuts that stage 3 may need."""
    hardware = start.hardware
    trial = Trial(
        model={},
        seq_len=1,
        precision=hardware.precisions[0],
        device=hardware.device,
        gpus=start.gpus,
        memory_bytes=None,
        host_memory_bytes=None,
        seed=0,
        knobs={},
        ds_config={ZERO: {"stage": 3}, MICRO_BATCH_KEY: 1, ACCUMULATION_KEY: 1},
    )
    return DryRequest(
        trial=trial,
        rank=0,
        ranks_per_node=start.gpus,
        capability=hardware.capability or 0,
        fast_kernels=list(PACKAGES) if hardware.device == "cuda" else [],
    )
