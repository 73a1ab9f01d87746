"""Dry runs against real CPU ranks: five architectures, every stage, 1 and 2 ranks, the other knobs drawn at random."""

import argparse
import itertools
import random

import pandas as pd
from harness import open_harness

from autotune.knobs.build import build_trial
from autotune.search.gate import Gate
from autotune.search.study import random_candidate
from autotune.spec.estimate import Estimate
from autotune.spec.trial import TrialLength

SIZES = {"hidden_size": 128, "num_hidden_layers": 3, "num_attention_heads": 4, "vocab_size": 2000}
MODELS = {
    "llama": SIZES | {"intermediate_size": 344, "num_key_value_heads": 2},
    "gpt2": {"n_embd": 128, "n_layer": 3, "n_head": 4, "vocab_size": 2001, "n_positions": 256},
    "bloom": {"hidden_size": 128, "n_layer": 3, "n_head": 4, "vocab_size": 2000},
    "t5": {"d_model": 128, "d_ff": 256, "d_kv": 32, "num_layers": 2, "num_heads": 4, "vocab_size": 2000}
    | {"decoder_start_token_id": 0},
    "mixtral": SIZES | {"intermediate_size": 128, "num_key_value_heads": 2, "num_local_experts": 4},
}


def compare(harness, name, stage, generator):
    job = {"model": {"model_type": name, **MODELS[name]}, "global_batch": 4 * harness.gpus}
    job |= {"seq_len": generator.choice([32, 128]), "precision": generator.choice(["bf16", "fp32"])}
    space = harness.space(**job, set={"zero_stage": stage, "compile": False})
    knobs = random_candidate(space, generator)
    estimate = harness.estimator(space.setup, knobs)
    record = harness.run(build_trial(space.setup, knobs, TrialLength(least_timed=1, most_timed=1)))
    assert record.status == "ok", (name, knobs, record.reason)
    assert isinstance(estimate, Estimate), (name, knobs, estimate)
    just_fitting = space.setup.model_copy(update={"memory_bytes": record.peak_bytes})
    return {
        "model": name,
        "ranks": harness.gpus,
        "precision": job["precision"],
        **{knob: knobs[knob] for knob in ("zero_stage", "micro_batch", "checkpointing", "attention")},
        "phase": record.peak_phase,
        "MiB": record.peak_bytes / 2**20,
        "error %": 100 * (estimate.peak_bytes / record.peak_bytes - 1),
        "skipped": Gate(just_fitting).refusal(estimate) is not None,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    generator, rows = random.Random(parser.parse_args().seed), []
    for ranks, repeats in ((1, 1), (2, 2)):
        with open_harness(ranks) as harness:
            cases = itertools.product(MODELS, range(4), range(repeats))
            rows += [compare(harness, name, stage, generator) for name, stage, _ in cases]
    table = pd.DataFrame(rows)
    errors = table["error %"].abs()
    print(table.round(2).to_string(index=False))
    print(f"{len(table)} configs: median {errors.median():.3f}%, worst {errors.max():.2f}%, {sum(errors > 1)} over 1%")
    print(f"skipped under a limit that they just fit: {table['skipped'].sum()}")


if __name__ == "__main__":
    main()
