"""report.html: one file that opens offline."""

import json

import jinja2

from autotune.report import summary
from autotune.spec.knobs import describe
from autotune.spec.outcome import Outcome

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("autotune.report", "."), autoescape=True, undefined=jinja2.StrictUndefined
)


def render_page(outcome: Outcome) -> str:
    return _TEMPLATES.get_template("page.html").render(
        headline=summary.headline(outcome),
        sections=summary.sections(outcome),
        ds_config=json.dumps(outcome.best.ds_config, indent=2) if outcome.best else None,
        trials=outcome.trials,
        describe_knobs=describe,
        describe_record=summary.describe_record,
    )
