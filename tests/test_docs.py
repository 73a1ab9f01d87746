import json
import re
import runpy

import jsonschema
import pytest
import yaml
from support import ROOT

import autotune
from autotune.spec.job import Job, read_job
from autotune.spec.job_schema import job_schema

SCHEMA = json.loads((ROOT / "docs/job.schema.json").read_text())
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]


def test_the_knob_table_is_current():
    table = runpy.run_path(ROOT / "scripts/knob_table.py")["table"]()
    assert table in (ROOT / "docs/knobs.md").read_text(), "run scripts/knob_table.py"


def test_the_public_surface_is_documented():
    assert [key for key in Job.model_fields if f"`{key}`" not in (ROOT / "docs/jobs.md").read_text()] == []
    assert [name for name in autotune.__all__ if name not in (ROOT / "docs/python.md").read_text()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("path", sorted(ROOT.glob("trials/*.yaml")), ids=lambda path: path.name)
def test_the_shipped_jobs_are_valid(path):
    assert read_job(path, {}).model
    jsonschema.validate(yaml.safe_load(path.read_text()), SCHEMA)


def test_the_schema_is_current_and_strict():
    assert SCHEMA.items() >= job_schema().items(), "run scripts/job_schema.py"
    assert SCHEMA["properties"].keys() == Job.model_fields.keys() - {"batches", "loss"}
    validator = jsonschema.Draft202012Validator(SCHEMA)
    assert not any(map(validator.is_valid, ({"seq_lne": 8}, {"memory": 40}, {"set": {"stage": 2}}, {"gpus": 0})))


def test_the_tests_that_the_manual_names_exist():
    named = set(re.findall(r"`(test_\w+)`", (ROOT / "docs/faults.md").read_text()))
    written = {name for path in ROOT.glob("tests/*.py") for name in re.findall(r"def (test_\w+)", path.read_text())}
    assert named - written == set()
