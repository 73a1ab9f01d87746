"""One run folder, stopped in every way and resumed each time."""

import json
import os
import signal

from support import SHALLOW, Command, autotune, ranks_among, wait_until, write_job

from autotune.cli.main import app

# There are more candidates than the stops take. All are far slower than the baseline, so that none is confirmed.
BASELINE = {"zero_stage": 1, "micro_batch": 360}
SPACE = {"knobs": {"micro_batch": [1, 2, 3, 4, 5, 6, 8, 9, 10, 12, 15, 18]}}


def finished(folder):
    records = {path.parent.name: json.loads(path.read_text()) for path in folder.glob("run/trials/*/record.json")}
    return {
        number: record
        for number, record in records.items()
        if record["status"] != "interrupted" and record["launched"] and record["purpose"] == "search"
    }


def start_and_reach_a_trial(folder):
    before = len(finished(folder))
    command = Command("run", "job.yaml", "--time", "1h", "--trials", 100, "--json", cwd=folder)
    wait_until(lambda: len(finished(folder)) > before and ranks_among(command.processes()))
    return command


def test_every_way_of_stopping_keeps_the_work_and_leaves_no_process(tmp_path, warm_ranks, capsys):
    write_job(tmp_path, model=SHALLOW, baseline=BASELINE, space=SPACE, seq_len=2, global_batch=720, out="run")

    command = start_and_reach_a_trial(tmp_path)
    second = autotune("run", "job.yaml", cwd=tmp_path)
    assert (second.status, "another run is using" in second.stderr) == (2, True)
    os.killpg(command.process.pid, signal.SIGINT)  # as a terminal sends Ctrl-C
    assert command.finish().status == 130
    assert (command.json["status"], command.json["best"]["status"]) == ("interrupted", "ok")
    assert "Traceback" not in command.stderr
    assert command.processes() == []
    kept = finished(tmp_path)

    command = start_and_reach_a_trial(tmp_path)
    (ray_node,) = [process for process in command.processes() if process.name() == "raylet"]
    for process in (*ray_node.children(), ray_node):  # its actor would otherwise work on for some seconds
        process.kill()
    wait_until(lambda: "Going on.\nResuming" in command.stderr)
    command.process.terminate()
    assert (command.finish().status, command.json["status"]) == (130, "interrupted")
    assert command.processes() == []

    command = start_and_reach_a_trial(tmp_path)
    command.process.kill()
    command.finish()
    wait_until(lambda: not command.processes(), seconds=20)

    late = autotune("run", "job.yaml", "--time", "2s", "--json", cwd=tmp_path)
    assert (late.status, late.json["status"], late.json["reason"]) == (0, "ok", "the time was up")
    assert late.processes() == []

    trials = len(finished(tmp_path)) + 1
    assert app(["run", "job.yaml", f"--trials={trials}", "--json"], standalone_mode=False) == 0
    last = json.loads(capsys.readouterr().out)
    assert kept.items() <= finished(tmp_path).items()
    knobs = [json.dumps(t["knobs"]) for t in last["trials"] if t["launched"] and t["status"] != "interrupted"]
    assert len(knobs) == len(set(knobs)) == trials
