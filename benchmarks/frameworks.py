"""Tunes real frameworks from their own commands, each with its own pins, and trains with the exports."""

import argparse
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import pandas as pd
from environments import DEFAULT_FOLDER, LIBRARIES, ROOT, autotune, build, check_training, train

# Each has its environment, its command, and the length at which its own settings cut a row.
CASES = {
    "llama-factory": (
        "llama-factory",
        "FORCE_TORCHRUN=1 NPROC_PER_NODE=2 llamafactory-cli train llama_factory.yaml",
        256,
    ),
    "trl-sft": ("trl", "trl sft --config trl_sft.yaml --nproc_per_node 2", 256),
    "trl-dpo": ("trl", "bash trl_dpo.sh", 128),
    # With more ranks, Axolotl asks CUDA whether they can reach each other.
    "axolotl": ("axolotl", "axolotl train axolotl.yaml --launcher torchrun -- --nproc_per_node 1", 384),
    "swift": ("swift", "bash swift.sh", 384),
}
# The pins make sure that the answer differs from the baseline in an argument and in the config.
SEARCH = ("--space", "quick", "--trials", 2, "--set", "micro_batch=2", "--set", "zero_stage=2")


def files_in(folder):
    return {path: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def prove(name, environment, folder):
    _, command, length_limit = CASES[name]
    shutil.copytree(ROOT / "trials/frameworks", folder, dirs_exist_ok=True)
    subprocess.run([environment / "bin/python", "prepare.py"], cwd=folder, check=True, capture_output=True)
    before = files_in(folder)
    job = (*SEARCH, "--python", environment, "--out", "run")
    result = autotune("run", *job, "--", *shlex.split(command), folder=folder)
    exported = autotune("export", "run", "--for", "command", folder=folder)
    assert files_in(folder) == before, "a file of the user's was changed, or a later line ran"
    assert not (folder / "out").exists(), "a trial wrote to the user's output folder"
    setup, survey = result["setup"], result["setup"]["script"]["survey"]
    assert setup["seq_len"] == length_limit, setup["notes"]
    print((folder / "run/export/command/changes.diff").read_text(), exported["command"], sep="\n", flush=True)

    ranks = train(exported["command"], environment, folder)
    check_training(ranks, result["best"])
    assert ranks[0]["lora_alpha"] == (survey["lora"] or {"options": {}})["options"].get("lora_alpha")
    return {
        "case": name,
        **{library: setup["hardware"]["versions"][library] for library in LIBRARIES},
        "rows a sample": survey["rows_per_sample"],
        "evaluation": survey["has_evaluation"],
        "same model": result["best"]["same_model"] != "not checked",
        "updates with the export": ranks[0]["updates"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"of {', '.join(CASES)}")
    parser.add_argument("--folder", default=DEFAULT_FOLDER, help="for the environments, of about 7 GB each")
    arguments = parser.parse_args()
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", AXOLOTL_DO_NOT_TRACK="1")
    rows = []
    for name in arguments.cases:
        folder = Path(tempfile.mkdtemp(prefix=f"framework-{name}-"))  # it stays if a check fails
        rows.append(prove(name, build(CASES[name][0], arguments.folder), folder))
        print(rows[-1], flush=True)
        shutil.rmtree(folder)
    print(pd.DataFrame(rows).to_markdown(index=False, disable_numparse=True))


if __name__ == "__main__":
    main()
