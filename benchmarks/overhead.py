"""What the product itself costs: `--help`, bad input, a warm trial, and stopping ranks."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def timed(*arguments, cwd):
    started = time.perf_counter()
    command = [sys.executable, "-m", "autotune", *arguments]
    done = subprocess.run(command, cwd=cwd, capture_output=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    return time.perf_counter() - started, done


def main():
    with tempfile.TemporaryDirectory() as folder:
        for name, arguments in {"--help": ["--help"], "bad input": ["run", "--memory", "40"]}.items():
            print(f"{name}: {statistics.median(timed(*arguments, cwd=folder)[0] for _ in range(5)):.2f} s")

        _, done = timed("run", "--json", cwd=folder)
        warm = [trial for trial in json.loads(done.stdout)["trials"][1:] if trial["status"] in ("ok", "slow")]
        extra = [trial["seconds"] - trial["training_seconds"] for trial in warm]
        print(f"a warm trial beyond its steps: median {statistics.median(extra):.2f} s, most {max(extra):.2f} s")

        _, done = timed("run", "--json", "--memory", "45MB", "--trials", "1", "--out", "tight", cwd=folder)
        trial = json.loads(done.stdout)["baseline"]
        assert trial["status"] == "oom"
        failed_at = json.loads(Path(folder, "tight/trials/0000/record.json").read_text())["failed_at"]
        print(f"from out of memory to all ranks gone: {trial['started_at'] + trial['seconds'] - failed_at:.2f} s")


if __name__ == "__main__":
    main()
