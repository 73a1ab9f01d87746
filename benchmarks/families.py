"""Estimates a small model of each of the 30 families in families.yaml, and holds its parameters to the real model's.

Usage: python benchmarks/families.py [FAMILY ...]

The real model is the class that `architectures` names, saved and loaded again by transformers alone, with PEFT's
adapters if the job has some. It is not quantized, since a quantized weight counts as the parameters that it stands for.
The exit status is 1 after a wrong count, a crash, a hang, or more than three refusals. A refusal's reason is printed
for the reader to judge.
"""

import contextlib
import copy
import json
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import peft
import transformers
import yaml

import autotune
from autotune.tuning import planner

FAMILIES = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text())["families"]
JOB = {"gpu": "A100-80GB", "gpus": 2, "seq_len": 384, "time": "3m"}
MOST_REFUSALS = 3
SAME, REFUSED, WRONG, FAILED = "same", "refused", "WRONG", "FAILED"


def real_parameters(job):
    content = {key: value for key, value in copy.deepcopy(job["model"]).items() if key != "quantization_config"}
    model_class = getattr(transformers, content["architectures"][0])
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(content))
        model_class(transformers.AutoConfig.from_pretrained(folder)).save_pretrained(folder)
        model = model_class.from_pretrained(folder)
    if "lora_rank" in job:
        model = peft.get_peft_model(model, peft.LoraConfig(r=job["lora_rank"], target_modules=job["lora_targets"]))
    return sum(parameter.numel() for parameter in model.parameters())


def try_family(job):
    """Gives the outcome, and the rest of the family's row."""
    real = real_parameters(job)
    try:
        estimated = autotune.estimate(**JOB | job).parameters
    except autotune.BadInput as error:
        return REFUSED, f"{real:,} | | {error}"
    except Exception as error:  # a dry run that crashed or ran out of time, or a bug
        return FAILED, f"{real:,} | | {type(error).__name__}: {str(error).splitlines()[0][:300]}"
    return SAME if estimated == real else WRONG, f"{real:,} | {estimated:,} |"


@contextlib.contextmanager
def shared_workers():
    """Lets all estimates use one fork server, whose start takes longer than a small model's dry run."""
    with contextlib.closing(planner.local_workers()) as workers:
        lent = mock.Mock(wraps=workers, log=workers.log, close=lambda: None)
        with mock.patch.object(planner, "local_workers", return_value=lent):
            yield


def describe_job(job):
    options = {key: job[key] for key in ("objective", "quantize", "lora_rank", "images", "freeze") if key in job}
    words = [job["model"]["architectures"][0], job["model"].get("quantization_config", {}).get("quant_method")]
    return ", ".join([*filter(None, words), *(f"{key} {value}" for key, value in options.items())])


def main(names):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    outcomes = Counter()
    print("| family | job | outcome | seconds | real | estimated | reason |\n|---|---|---|---|---|---|---|")
    with shared_workers():
        for name in names or FAMILIES:
            started = time.monotonic()
            outcome, rest = try_family(FAMILIES[name])
            outcomes[outcome] += 1
            seconds = time.monotonic() - started
            print(f"| {name} | {describe_job(FAMILIES[name])} | {outcome} | {seconds:.0f} | {rest} |", flush=True)
    print("\n" + ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items()))
    return bool(outcomes[WRONG] or outcomes[FAILED] or outcomes[REFUSED] > MOST_REFUSALS)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
