"""A toy knob, as the one file that it needs in autotune/knobs/families."""

from autotune.knobs.knob import Knob
from autotune.spec.units import parse_count


class Pause(Knob):
    """Makes every forward pass wait, so that a test knows which of two values is faster."""

    name = "pause_ms"
    meaning = "Milliseconds that each forward pass waits."
    default = 0
    off_value = 0

    def parse(self, value):
        return parse_count(value)

    def auto_values(self, setup):
        return [1]

    def user_steps(self, candidate, config, setup):
        return [f"pause_ms: wait {candidate[self.name]} ms before each forward pass"]

    def model_code(self, value):
        return [
            "import time",
            f"model.pause_ms = {value}",
            "model.register_forward_pre_hook(lambda module, _: time.sleep(module.pause_ms / 1000))",
        ]


KNOBS = (Pause(),)
