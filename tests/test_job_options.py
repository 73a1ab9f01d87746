"""A field of `Job` is all that the commands' options and the schema need."""

from typing import Annotated, Literal

import pytest
import typer
from typer.testing import CliRunner

from autotune.cli import options
from autotune.cli.main import app
from autotune.inputs import job, job_schema
from autotune.inputs.job_key import RUN, Key
from autotune.inputs.job_values import Count


class LaterJob(job.Job):
    videos: Annotated[Count | None, Key("Videos per sample.", "N", meaning_in={"plan": "Videos to assume."})] = None
    goal: Annotated[Literal["sft", "dpo"], Key("What is trained.", "sft|dpo", commands=RUN)] = "sft"
    trust_code: Annotated[bool, Key("Run the model's own code.")] = False


@pytest.fixture
def later_app(monkeypatch):
    """Commands that print the options which they get, in a release whose jobs have more keys."""
    monkeypatch.setattr(job, "Job", LaterJob)
    later = typer.Typer(rich_markup_mode=None)

    @later.command()
    @options.with_job_options
    def run(job_options: options.JobOptions):
        print(job_options)

    @later.command()
    @options.with_job_options
    def plan(job_options: options.JobOptions):
        print(job_options)

    return lambda line: CliRunner().invoke(later, line.split())


def test_a_new_field_is_an_option_whose_value_stays_text(later_app):
    given = later_app("run --set a=1 --set b=2 --videos 1e1 --goal dpo --trust-code").output
    assert given == f"{ {'set': ['a=1', 'b=2'], 'videos': '1e1', 'goal': 'dpo', 'trust_code': True} }\n"
    assert later_app("run").output == "{}\n"


def test_a_new_field_is_only_in_the_commands_that_it_names(later_app):
    assert "No such option: --goal" in later_app("plan --goal dpo").output
    assert "--videos N Videos per sample." in " ".join(later_app("run --help").output.split())
    assert "--videos N Videos to assume." in " ".join(later_app("plan --help").output.split())


def test_a_new_field_is_in_the_schema(monkeypatch):
    monkeypatch.setattr(job, "Job", LaterJob)
    monkeypatch.setattr(job_schema, "Job", LaterJob)
    properties = job_schema.job_schema()["properties"]
    assert properties["videos"] == properties["seq_len"] | {"description": "Videos per sample."}
    assert properties["goal"]["enum"] == ["sft", "dpo"]


def test_every_command_that_a_key_names_has_its_option():
    commands = typer.main.get_command(app).commands
    for name, key in job.job_keys().items():
        for command in {*key.commands, *key.meaning_in}:
            helps = {parameter.name: parameter.help for parameter in commands[command].params}
            assert helps[name] == key.help(command)
