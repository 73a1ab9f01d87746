"""Kills processes and closes terminals at random moments, and checks that nothing is lost.

python benchmarks/faults.py [--kills 50] [--terminals 12] [--seed 0]

A service of its own works through small jobs, while a rank, a Ray node, the tuner or the server is killed, or the
service's terminal is closed. Then terminals are closed under runs and sweeps. Half of the terminals send SIGHUP as
they close, and the others have a command that was disowned. Only processes that this starts are killed.
"""

import argparse
import contextlib
import csv
import itertools
import json
import os
import pty
import random
import re
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections import Counter
from pathlib import Path

import httpx
import psutil

from autotune.tuning.demo import MODEL

JOB = {"model": MODEL | {"hidden_size": 64}, "seq_len": 32, "gpus": 2, "precision": "fp32", "space": "quick"}
VICTIMS = ("rank", "ray node", "tuner", "server")
TERMINALS = [(command, sends_sighup) for sends_sighup in (False, True) for command in ("serve", "run", "sweep")]
MARK = uuid.uuid4().hex  # in the environment of every process that this starts
INTERRUPTED = 130
# This makes its standard input its controlling terminal, as a login does, and then becomes the command.
LOG_IN = "import fcntl, os, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0); os.execv(sys.argv[1], sys.argv[1:])"


class Terminal:
    """A real pseudo-terminal in which one `autotune` command runs."""

    def __init__(self, *arguments, sends_sighup):
        self.sends_sighup, self.shown = sends_sighup, ""
        self._must_close = threading.Event()
        window, terminal = pty.openpty()
        command = [sys.executable, "-m", "autotune", *map(str, arguments)]
        if sends_sighup:
            command = [sys.executable, "-c", LOG_IN, *command]
        environment = os.environ | {"AUTOTUNE_TOKEN": MARK, "FAULTS_MARK": MARK, "SPT_NOENV": "1"}
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
        self.process = subprocess.Popen(command, env=environment, start_new_session=True, **streams)
        os.close(terminal)
        self._showing = threading.Thread(target=self._show, args=(window,), daemon=True)
        self._showing.start()

    @property
    def is_open(self):
        return self._showing.is_alive()

    def close(self):
        self._must_close.set()
        self._showing.join()

    def _show(self, window):
        with contextlib.suppress(OSError):  # the command has ended
            while not self._must_close.is_set():
                if select.select([window], [], [], 0.05)[0]:
                    self.shown += os.read(window, 65536).decode(errors="replace")
        os.close(window)


def our_processes():
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("FAULTS_MARK") == MARK:
                yield process


class Service:
    def __init__(self, folder):
        self.folder = folder
        self.start()

    def start(self, sends_sighup=False):
        self.terminal = Terminal("serve", "--port", "0", "--out", self.folder, sends_sighup=sends_sighup)
        self.process = self.terminal.process
        while not (url := re.search(r"(http://\S+)\s", self.terminal.shown)):
            assert self.terminal.is_open, f"The service did not start: {self.terminal.shown}"
            time.sleep(0.05)
        self.http = httpx.Client(base_url=url[1], headers={"Authorization": f"Bearer {MARK}"}, timeout=60)

    def stop(self):
        self.process.terminate()
        self.process.wait()

    def open_jobs(self):
        return [job for job in self.http.get("/jobs").json() if not job["ended_at"]]


def find(victim):
    found = []
    for process in our_processes():
        with contextlib.suppress(psutil.Error, OSError):
            is_rank = re.search(r"/rank\d+\.log$", str(Path(f"/proc/{process.pid}/fd/1").readlink()))
            is_tuner = "autotune.service.job_process" in process.cmdline()
            if {"rank": is_rank, "ray node": process.name() == "raylet", "tuner": is_tuner}[victim]:
                found.append(process)
    return found


def finished_records(folder):
    records = {path: path.read_text() for path in folder.glob("**/trials/*/record.json")}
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


def wait_for_a_moment(service, generator, accepted, needs_a_trial=False):
    """Keeps the queue filled until a moment from the start of a job's process to a few seconds into its trials."""
    in_a_trial = needs_a_trial or generator.random() < 0.7
    while True:
        if len(service.open_jobs()) < 2:
            job = JOB | {"trials": 4, "seed": len(accepted)}
            accepted.append(service.http.post("/jobs", json=job).raise_for_status().json()["id"])
        if find("rank" if in_a_trial else "tuner"):
            time.sleep(generator.uniform(0, 5 if in_a_trial else 10))
            return
        time.sleep(0.2)


def kill(service, victim, generator, accepted):
    while True:
        wait_for_a_moment(service, generator, accepted, needs_a_trial=victim == "rank")
        if victim == "server":
            service.process.kill()
            service.process.wait()
            return service.start()
        if targets := find(victim):
            with contextlib.suppress(psutil.NoSuchProcess):
                return generator.choice(targets).kill()


def close_under_the_service(service, sends_sighup, generator, accepted):
    """Tells whether the service did as it should: stop in order on SIGHUP, and else go on."""
    if not service.terminal.is_open or service.terminal.sends_sighup != sends_sighup:
        service.stop()
        service.start(sends_sighup)
    wait_for_a_moment(service, generator, accepted)
    service.terminal.close()
    if sends_sighup:
        status = service.process.wait(60)
        service.start()
        return status in (0, INTERRUPTED)
    with socket.create_connection((service.http.base_url.host, service.http.base_url.port)) as connection:
        connection.sendall(b"not HTTP\r\n\r\n")  # of which the service warns on its terminal
        connection.recv(1)
    time.sleep(1)
    return service.process.poll() is None


def close_under_a_command(command, sends_sighup, generator, folder, look):
    """Tells whether a run or a sweep did as it should: save and resume after SIGHUP, and else go on to its answer."""
    job = JOB | {"trials": 2}
    content = job if command == "run" else {"time": "1h", "jobs": [job | {"name": "small"}]}
    file = folder.with_suffix(".yaml")
    file.write_text(json.dumps(content))
    answer = folder / ("result.json" if command == "run" else "summary.json")
    terminal = Terminal(command, file, "--out", folder, sends_sighup=sends_sighup)
    try:
        awaited = "rank" if generator.random() < 0.7 else "ray node"
        while terminal.is_open and not find(awaited):
            time.sleep(0.2)
        time.sleep(generator.uniform(0, 10))
        terminal.close()
        status = terminal.process.wait()
        look()
        if sends_sighup and status == INTERRUPTED and answer.exists():
            terminal = Terminal(command, file, "--out", folder, sends_sighup=False)
            status = terminal.process.wait()
    finally:
        terminal.process.kill()
    return status == 0 and json.loads(answer.read_text())["status"] == "ok"


def describe(command, sends_sighup):
    return f"closed the terminal of `{command}`, {'with SIGHUP' if sends_sighup else 'disowned'}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--terminals", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    signal.signal(signal.SIGHUP, lambda *_: None)  # under nohup, the commands would otherwise inherit its ignoring
    generator, folder = random.Random(options.seed), Path(tempfile.mkdtemp(prefix="faults-"))
    victims = list(itertools.islice(itertools.cycle(VICTIMS), options.kills))
    terminals = list(itertools.islice(itertools.cycle(TERMINALS), options.terminals))
    on_the_service = victims + [terminal for terminal in terminals if terminal[0] == "serve"]
    generator.shuffle(on_the_service)
    service, accepted, seen, damaged, mishandled = Service(folder / "service"), [], [], set(), []

    def look():
        seen.extend(finished_records(folder).items())
        damaged.update(unreadable(folder))

    def note(terminal, went_well):
        print(f"{describe(*terminal)}{'' if went_well else ': MISHANDLED'}", file=sys.stderr)
        if not went_well:
            mishandled.append(terminal)

    try:
        for fault in on_the_service:
            if fault in VICTIMS:
                kill(service, fault, generator, accepted)
                print(f"killed the {fault}", file=sys.stderr)
            else:
                note(fault, close_under_the_service(service, fault[1], generator, accepted))
            look()
        while service.open_jobs():
            time.sleep(1)
        statuses = Counter(service.http.get(f"/jobs/{id}").json().get("status") for id in accepted)
    finally:
        service.stop()
    for number, terminal in enumerate(terminals):
        if terminal[0] != "serve":
            note(terminal, close_under_a_command(*terminal, generator, folder / f"{terminal[0]}-{number}", look))
    _, left = psutil.wait_procs(list(our_processes()), timeout=20)
    final = finished_records(folder)
    records = [json.loads(text) | {"job": path.parents[2]} for path, text in final.items()]
    searched = [(r["job"], json.dumps(r["knobs"])) for r in records if r["launched"] and r["purpose"] == "search"]
    faults = {
        "accepted jobs without an answer": len(accepted) - statuses["ok"],
        "finished trials lost or changed": len({path for path, text in seen if final.get(path) != text}),
        "trials repeated": len(searched) - len(set(searched)),
        "trials blamed for a kill": sum(record["status"] not in ("ok", "slow") for record in records),
        "closed terminals mishandled": len(mishandled),
        "unreadable files": len(damaged | set(unreadable(folder))),
        "processes left": len(left),
    }
    print(f"kills: {dict(Counter(victims))}; closed terminals: {dict(Counter(command for command, _ in terminals))}")
    print(f"jobs: {dict(statuses)}; finished trials: {len(records)}; in {folder}")
    print(*(f"{name}: {count}" for name, count in faults.items()), sep="\n")
    sys.exit(any(faults.values()))


if __name__ == "__main__":
    main()
