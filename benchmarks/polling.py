"""The CPU time that a service spends on one poll of a large sweep.

python benchmarks/polling.py [--records 8000]

The sweep's records are copies of a real one. In the first case it has 200 jobs that have ended, and in the second all
records belong to one job that has not. The time is that of the service's whole process, with its HTTP.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil

from autotune.inputs.inputs import Inputs
from autotune.inputs.job import read_job
from autotune.inputs.transport import pack_job
from autotune.service.state import State
from autotune.spec.sweep_summary import JobSummary, SweepSummary
from autotune.store.run_folder import RunFolder
from autotune.store.sweep_folder import SweepFolder

RECORDED = Path(__file__).parents[1] / "trials/recorded"
POLLS = 50


def add_sweep(folder, jobs, records, has_ended):
    record = RunFolder(RECORDED).outcome().trials[0]
    content = pack_job(Inputs.read(read_job(RECORDED / "job.yaml", {})))
    names = [f"job{number}" for number in range(jobs)]
    state = State(folder / "service.db")
    id = state.submit("sweep", "large", {"name": "large", "jobs": dict.fromkeys(names, content)}).id
    state.end(id, "ok", None, False)  # so that the service does not run it
    for name in names:
        for number in range(records // jobs):
            trial = RunFolder(folder / "sweeps" / id / name).trial_folder(number)
            trial.mkdir(parents=True)
            (trial / "record.json").write_text(json.dumps(record.model_dump(mode="json") | {"number": number}))
    ended = {"status": "ok", "launches": records // jobs, "knobs": record.knobs, "versions": record.versions}
    lines = [JobSummary(name=name, job=content, **ended if has_ended else {}) for name in names]
    summary = SweepSummary(name="large", status="running", started_at=time.time(), deadline=time.time(), jobs=lines)
    SweepFolder(folder / "sweeps" / id).save(summary)
    return id


def cpu_seconds_per_poll(process, http, id, polls, records):
    before = sum(process.cpu_times()[:2])
    for _ in range(polls):
        assert http.get(f"/sweeps/{id}").json()["trials"] == records
    return (sum(process.cpu_times()[:2]) - before) / polls


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=8000)
    records = parser.parse_args().records
    with tempfile.TemporaryDirectory() as name:
        cases = {
            "200 jobs that have ended": add_sweep(Path(name), 200, records, has_ended=True),
            "one job that has not": add_sweep(Path(name), 1, records, has_ended=False),
        }
        command = [sys.executable, "-m", "autotune", "serve", "--port", "0", "--out", name]
        environment = os.environ | {"AUTOTUNE_TOKEN": "token"}
        with psutil.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as service:
            try:
                address = re.search(r"http://\S+", service.stdout.readline())[0]
                http = httpx.Client(base_url=address, headers={"Authorization": "Bearer token"}, timeout=60)
                http.get("/sweeps")  # its start is no part of a poll
                for case, id in cases.items():
                    first = cpu_seconds_per_poll(service, http, id, 1, records)
                    later = cpu_seconds_per_poll(service, http, id, POLLS, records)
                    print(f"{case}: {first:.3f} CPU s for the first poll, and {later:.3f} for each later one")
            finally:
                service.terminate()


if __name__ == "__main__":
    main()
