"""Proves the product on four stacks, each in an environment that has nothing of it, and prints the manual's table."""

import argparse
import itertools
import random
import shutil
import tempfile
from pathlib import Path

import pandas as pd
from cpu_peaks import compare
from environments import DEFAULT_FOLDER, LIBRARIES, ROOT, autotune, build, check_training, train
from harness import open_harness

STACKS = ("oldest", "llama-factory", "gpu-image", "newest")
MODELS = ("llama", "gpt2", "bloom", "t5")
MAX_ERROR_PERCENT = 1
SEARCH = ("--gpus", 2, "--space", "quick", "--trials", 3)
MODEL = """{"model_type": "llama", "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2,
"num_attention_heads": 4, "vocab_size": 512}"""
# It is what the export's instructions say, on a model that is first saved with random weights.
TRAINS_WITH_THE_EXPORT = """
import torch, transformers, tuned
model = tuned.load_model(transformers.AutoModelForCausalLM, "model")
engine = tuned.initialize(model)
tokens = torch.arange(32).repeat(tuned.MICRO_BATCH, 1)
while engine.global_steps < 4:
    engine.backward(engine(input_ids=tokens, labels=tokens).loss)
    engine.step()
"""
SAVES_THE_MODEL = (
    "import transformers as t; "
    "t.AutoModelForCausalLM.from_config(t.AutoConfig.from_pretrained('model')).save_pretrained('model')"
)
TRAINER = "with_trainer.py --deepspeed ds_config.json --output_dir out --num_train_epochs 1 --report_to none"
BATCH = "--per_device_train_batch_size 1 --gradient_accumulation_steps 4"


def tune_a_model(environment, folder):
    """It has adapters and checkpoints, which older libraries treat differently."""
    (folder / "model").mkdir()
    (folder / "model/config.json").write_text(MODEL)
    (folder / "train.py").write_text(TRAINS_WITH_THE_EXPORT)
    job = ("--model", "model", "--seq-len", 32, "--global-batch", 8, "--precision", "fp32", "--lora-rank", 4)
    checkpoints = ("--baseline", "checkpointing=true")
    best = autotune("run", *job, *checkpoints, *SEARCH, "--python", environment, "--out", "a", folder=folder)["best"]
    assert best["same_model"] != "not checked", best
    command = autotune("export", "a", "--for", "deepspeed", folder=folder)["command"]
    saving = f'LOCAL_RANK=0 python -c "{SAVES_THE_MODEL}"'
    check_training(train(f"{saving} && {command}", environment, folder), best)


def tune_a_script(environment, folder):
    """The launcher's path alone tells the tuner which environment it is."""
    shutil.copytree(ROOT / "trials/scripts", folder, dirs_exist_ok=True)
    command = [environment / "bin/torchrun", "--nproc_per_node", 2, *TRAINER.split(), *BATCH.split()]
    result = autotune("run", *SEARCH, "--out", "b", "--", *command, folder=folder)
    assert Path(result["setup"]["python"]).parents[1] == environment, result["setup"]["python"]
    exported = autotune("export", "b", "--for", "command", folder=folder)
    check_training(train(exported["command"], environment, folder), result["best"])


def dry_run_errors(environment):
    generator = random.Random(0)
    with open_harness(2, str(environment / "bin/python")) as harness:
        cases = itertools.product(MODELS, range(4))
        return [abs(compare(harness, name, stage, generator)["error %"]) for name, stage in cases]


def prove(name, environment, folder):
    diagnosis = autotune("doctor", "--python", environment, folder=folder)
    tune_a_model(environment, folder)
    tune_a_script(environment, folder)
    errors = dry_run_errors(environment)
    assert max(errors) <= MAX_ERROR_PERCENT, errors
    return {
        "stack": name,
        **{library: diagnosis["hardware"]["versions"][library] for library in LIBRARIES},
        f"worst of {len(errors)} dry runs": f"{max(errors):.2f}%",
        "dry-runs a GPU": "yes" if diagnosis["capabilities"]["can_dry_run_a_gpu"] else "no",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stacks", nargs="*", default=STACKS, help=f"of {', '.join(STACKS)}")
    parser.add_argument("--folder", default=DEFAULT_FOLDER, help="for the environments, of about 7 GB each")
    arguments = parser.parse_args()
    rows = []
    for name in arguments.stacks:
        folder = Path(tempfile.mkdtemp(prefix=f"stack-{name}-"))  # it stays if a check fails
        rows.append(prove(name, build(name, arguments.folder), folder))
        print(rows[-1], flush=True)
        shutil.rmtree(folder)
    print(pd.DataFrame(rows).to_markdown(index=False, disable_numparse=True))


if __name__ == "__main__":
    main()
