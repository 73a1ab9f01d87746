"""How close healthy configs come to being called `wrong`: random candidates of five architectures, against stage 1."""

import itertools
import random

from cpu_peaks import MODELS
from harness import open_harness

from autotune.search import same_model
from autotune.search.confirm import check_trial
from autotune.search.study import random_candidate


def main():
    generator, alarms, checked = random.Random(0), 0, 0
    with open_harness(2) as harness:
        for name, precision in itertools.product(MODELS, ("fp32", "bf16")):
            job = {"model": {"model_type": name, **MODELS[name]}, "seq_len": 64, "global_batch": 8}
            space = harness.space(**job, precision=precision, set={"compile": False})
            reference = harness.run(check_trial(space.setup, space.nearest({"zero_stage": 1})))
            if not same_model.can_be_reference(reference, precision):
                print(f"{name} {precision}: not checked, because the loss falls too little")
                continue
            gaps = []
            for stage in range(4):
                knobs = space.nearest(random_candidate(space, generator) | {"zero_stage": stage})
                check = harness.run(check_trial(space.setup, knobs))
                alarms += check.status != "ok" or same_model.disagreement(check, reference, precision) is not None
                checked += 1
                gaps.append(
                    max(abs(ours - theirs) for ours, theirs in zip(check.losses, reference.losses, strict=True))
                )
            fall = reference.losses[0] - reference.losses[-1]
            print(f"{name} {precision}: falls {fall:.2f}; gaps by stage {' '.join(f'{gap:.1e}' for gap in gaps)}")
    print(f"{alarms} false alarms in {checked} configs")


if __name__ == "__main__":
    main()
