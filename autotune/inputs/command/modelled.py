"""What the dry runs of a script stand for, in words."""

from autotune.spec.task import Modelled
from autotune.spec.workload import Script


def describe_script(script: Script | None, is_measured: bool) -> Modelled:
    """Says whose loss is trained on, and what dry runs lack. Where trials measure the script, that is only a note."""
    if not script:
        return Modelled()
    survey = script.survey
    trainer = survey.trl_trainer
    own = Modelled(objective=f"the loss of TRL's {trainer}" if trainer else "the script's own loss")
    lacking = []
    if script.dry_route == "replay":
        lacking.append(
            f"the script's own loss and any second model, because it cannot be dry-run itself ({script.why_not_dry}). "
            "Dry runs replay one of its batches in our own loop"
        )
    if script.dry_route == "script" and survey.has_input_ids and survey.lengths_vary and not script.stretches_batches:
        lacking.append("the script's own loss, any second model and the step time at the full length of a row")
    if script.dry_route and survey.generates_in_evaluation:
        lacking.append("the text that evaluation generates")
    if is_measured:
        return own + Modelled(notes=[f"Dry runs leave out {text}." for text in lacking])
    return own + Modelled(left_out=lacking)
