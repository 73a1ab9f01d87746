"""The manual's tables, links and quoted messages agree with the product."""

import ast
import inspect
import json
import re
import runpy

import jsonschema
import pytest
import yaml
from support import ROOT

import autotune
from autotune.inputs.job import Job, read_job
from autotune.inputs.job_schema import job_schema

SCHEMA = json.loads((ROOT / "docs/job.schema.json").read_text())
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_knob_table_is_current():
    table = runpy.run_path(ROOT / "scripts/knob_table.py")["table"]()
    assert table in (ROOT / "docs/knobs.md").read_text(), "run scripts/knob_table.py"


def first_cells(page, heading):
    """Gives what the first column of the table with this heading names in backticks, without any arguments."""
    table = re.search(rf"^\| {heading} \|.*\n(\|.*\n)+", (ROOT / page).read_text(), re.MULTILINE)[0]
    cells = [row.split("|")[1] for row in table.splitlines()[2:]]
    return {name for cell in cells for name in re.findall(r"`(\w+)", cell)}


def test_the_table_of_keys_has_a_row_for_each_key_and_no_other():
    assert first_cells("docs/jobs.md", "key") == Job.model_fields.keys()


def test_each_public_function_is_called_in_an_example():
    examples = "".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL))
    functions = {name for name in autotune.__all__ if inspect.isfunction(getattr(autotune, name))}
    assert set(re.findall(r"\bautotune\.(\w+)\(", examples)) == functions


def test_each_public_class_has_its_entry():
    classes = {name for name in autotune.__all__ if not inspect.isfunction(getattr(autotune, name))}
    assert first_cells("docs/python.md", "error") >= classes - {"Result"}


def test_the_table_of_a_result_has_a_row_for_each_member():
    members = {name for name in dir(autotune.Result) if not name.startswith("_")}
    assert members <= first_cells("docs/python.md", "`Result`")


def prose(page):
    """Gives a page's text without its code blocks, in which a comment would pass for a heading."""
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """Gives the anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def local_links(page):
    return re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    assert [link for link in local_links(page) if not leads_somewhere(page, link)] == []


def test_the_readme_lists_every_page():
    manual = (ROOT / "README.md").read_text().partition("\n## Manual\n")[2]
    listed = re.findall(r"^\| \[.*?\]\((docs/.*?)\)", manual, re.MULTILINE)
    assert sorted(ROOT / path for path in listed) == sorted(ROOT.glob("docs/*.md"))


@pytest.mark.parametrize("path", sorted(ROOT.glob("trials/*.yaml")), ids=lambda path: path.name)
def test_the_shipped_jobs_are_valid(path):
    assert read_job(path, {}).model
    jsonschema.validate(yaml.safe_load(path.read_text()), SCHEMA)


def test_the_schema_is_current_and_strict():
    assert {"$schema": SCHEMA["$schema"]} | job_schema() == SCHEMA, "run scripts/job_schema.py"
    assert SCHEMA["properties"].keys() == Job.model_fields.keys() - {"batches", "loss"}
    validator = jsonschema.Draft202012Validator(SCHEMA)
    assert not any(validator.is_valid({key: None}) for key in Job.model_fields)
    assert not any(map(validator.is_valid, ({"seq_lne": 8}, {"memory": 40}, {"set": {"stage": 2}}, {"gpus": 0})))


def strings_of_the_product():
    """Gives every string in the source. Each fixed part of an f-string is one."""
    nodes = (node for path in ROOT.glob("autotune/**/*.py") for node in ast.walk(ast.parse(path.read_text())))
    return [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]


def test_the_messages_that_troubleshooting_quotes_are_the_products():
    """A reader searches that page for the message on their screen, so a reworded message must be reworded there."""
    quoted = re.findall(r'"([^"]+)"', prose(ROOT / "docs/troubleshooting.md"))
    messages = "\n".join(strings_of_the_product())
    assert quoted
    assert [message for message in quoted if message not in messages] == []
