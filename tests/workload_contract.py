"""What the record of a trial that trained must hold, whether it was of a Hugging Face model, a factory or a script."""

import math


def check_contract(record):
    assert record.status == "ok", record.reason
    assert {name: record.live.get(name) for name in record.knobs} == record.knobs, record.live
    assert "attention_kernel" in record.live
    assert record.phase_peak_bytes.keys() >= {"start_up", "forward", "backward", "update"}
    assert record.peak_bytes == record.phase_peak_bytes[record.peak_phase] == max(record.phase_peak_bytes.values())
    assert record.phase_seconds.keys() == {"forward", "backward", "update"}
    assert record.step_seconds.keys() == {"micro_step", "boundary_step", "update"}
    assert record.tokens_per_s > 0
    assert len(record.losses) == 2 + len(record.update_seconds)  # with those of the warm-up
    assert all(math.isfinite(loss) for loss in record.losses)
