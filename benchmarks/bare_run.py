"""The whole time of a bare `autotune run`, against that of release 0.1.0, in turns.

Both get the precision that is today's default here, so they tune the same job. The release always took bf16, which is
far slower on a CPU that lacks it.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import released_code


def timed_run(code, *options):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "autotune", "run", "--json", *options]
        started = time.perf_counter()
        done = subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": str(code)}, capture_output=True)
        seconds = time.perf_counter() - started
    assert done.returncode == 0, done.stderr.decode()[-3000:]
    return seconds, json.loads(done.stdout)


def describe(name, seconds, answer):
    launches = [record for record in answer["trials"] + answer["confirmation"] if record["launched"]]
    gain = answer["speed_up"]["ratio"] if answer["speed_up"] else 1
    in_launches = sum(record["seconds"] for record in launches)
    return f"{name}: {seconds:.0f} s, of which {in_launches:.0f} in {len(launches)} launches; a speed-up of {gain:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        released_code.check_out(folder)
        subprocess.run([sys.executable, "-m", "compileall", "-q", f"{folder}/autotune"], check=True)
        for _ in range(parser.parse_args().rounds):
            ours, answer = timed_run(Path(__file__).parents[1])
            print(describe("today", ours, answer), flush=True)
            theirs, answer = timed_run(folder, "--precision", answer["setup"]["precision"])
            print(describe("0.1.0", theirs, answer), flush=True)
            ratios.append(ours / theirs)
    print(f"today over 0.1.0: {statistics.geometric_mean(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
