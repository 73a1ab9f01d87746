"""Kills a rank, a Ray node, the tuner and the server at random moments, and checks that nothing is lost.

python benchmarks/faults.py [--kills 50] [--seed 0]

A service of its own works through small jobs meanwhile. Only processes that descend from it are killed.
"""

import argparse
import contextlib
import csv
import itertools
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
import uuid
from collections import Counter
from pathlib import Path

import httpx
import psutil

from autotune.tuning.demo import MODEL

JOB = {"model": MODEL | {"hidden_size": 64}, "seq_len": 32, "gpus": 2, "precision": "fp32", "space": "quick"}
VICTIMS = ("rank", "ray node", "tuner", "server")


class Service:
    def __init__(self, folder):
        self.folder, self.mark = folder, uuid.uuid4().hex
        self.start()

    def start(self):
        environment = os.environ | {"AUTOTUNE_TOKEN": self.mark, "FAULTS_MARK": self.mark, "SPT_NOENV": "1"}
        command = [sys.executable, "-m", "autotune", "serve", "--port", "0", "--out", self.folder]
        self.process = subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)
        url = re.search(r"http://\S+", self.process.stdout.readline())[0]
        self.http = httpx.Client(base_url=url, headers={"Authorization": f"Bearer {self.mark}"}, timeout=60)

    def processes(self):
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("FAULTS_MARK") == self.mark:
                    yield process

    def find(self, victim):
        if victim == "server":
            return [psutil.Process(self.process.pid)]
        found = []
        for process in self.processes():
            with contextlib.suppress(psutil.Error, OSError):
                is_rank = re.search(r"/rank\d+\.log$", str(Path(f"/proc/{process.pid}/fd/1").readlink()))
                is_tuner = "autotune.service.job_process" in process.cmdline()
                if {"rank": is_rank, "ray node": process.name() == "raylet", "tuner": is_tuner}[victim]:
                    found.append(process)
        return found

    def open_jobs(self):
        return [job for job in self.http.get("/jobs").json() if not job["ended_at"]]


def finished_records(folder):
    records = {path: path.read_text() for path in folder.glob("jobs/*/trials/*/record.json")}
    return {path: text for path, text in records.items() if json.loads(text)["status"] != "interrupted"}


def unreadable(folder):
    for path in folder.rglob("*"):
        try:
            if path.suffix == ".json":
                json.loads(path.read_bytes())
            elif path.suffix == ".csv":
                list(csv.reader(path.read_text().splitlines(), strict=True))
        except (ValueError, csv.Error):
            yield path


def strike(service, victim, generator, accepted):
    """At a moment from the start of a job's process to a few seconds into its trials."""
    in_a_trial = victim == "rank" or generator.random() < 0.7
    while True:
        if len(service.open_jobs()) < 2:
            job = JOB | {"trials": 4, "seed": len(accepted)}
            accepted.append(service.http.post("/jobs", json=job).raise_for_status().json()["id"])
        if service.find("rank" if in_a_trial else "tuner"):
            time.sleep(generator.uniform(0, 5 if in_a_trial else 10))
            if targets := service.find(victim):
                with contextlib.suppress(psutil.NoSuchProcess):
                    return generator.choice(targets).kill()
        time.sleep(0.2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    generator, folder = random.Random(options.seed), Path(tempfile.mkdtemp(prefix="faults-"))
    victims = list(itertools.islice(itertools.cycle(VICTIMS), options.kills))
    generator.shuffle(victims)
    service, accepted, seen, damaged = Service(folder), [], [], set()
    try:
        for number, victim in enumerate(victims, 1):
            strike(service, victim, generator, accepted)
            seen += finished_records(folder).items()
            damaged |= set(unreadable(folder))
            print(f"{number}: killed the {victim}", file=sys.stderr)
            if victim == "server":
                service.process.wait()
                service.start()
        while service.open_jobs():
            time.sleep(1)
        statuses = Counter(service.http.get(f"/jobs/{id}").json().get("status") for id in accepted)
    finally:
        service.process.terminate()
        service.process.wait()
    _, left = psutil.wait_procs(list(service.processes()), timeout=20)
    final = finished_records(folder)
    records = [json.loads(text) | {"job": path.parents[2].name} for path, text in final.items()]
    searched = [(r["job"], json.dumps(r["knobs"])) for r in records if r["launched"] and r["purpose"] == "search"]
    faults = {
        "accepted jobs without an answer": len(accepted) - statuses["ok"],
        "finished trials lost or changed": len({path for path, text in seen if final.get(path) != text}),
        "trials repeated": len(searched) - len(set(searched)),
        "trials blamed for a kill": sum(record["status"] not in ("ok", "slow") for record in records),
        "unreadable files": len(damaged | set(unreadable(folder))),
        "processes left": len(left),
    }
    print(f"kills: {dict(Counter(victims))}; jobs: {dict(statuses)}; finished trials: {len(records)}; in {folder}")
    print(*(f"{name}: {count}" for name, count in faults.items()), sep="\n")
    sys.exit(any(faults.values()))


if __name__ == "__main__":
    main()
