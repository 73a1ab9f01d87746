"""Copies what earlier releases wrote, and describes the product as its users see it.

scripts/freeze_release.py stores these descriptions for a release, and the tests compare today's with them. So this
file uses only the public surface: the Python API, the command line, HTTP and files.
"""

import ast
import contextlib
import importlib.metadata
import inspect
import io
import json
import os
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import httpx
import yaml

import autotune
from autotune.cli.main import main

RELEASED = Path(__file__).parent / "released"
RELEASES = sorted(path.name for path in RELEASED.glob("[0-9]*"))
STORED_PROJECT = "/home/user/project"  # Stored files name this in place of the folder that they were made in.
NO_TIME = "0.000001s"  # With this deadline a run starts nothing, and answers from the records that it has.
FRAMEWORKS = ("deepspeed", "trainer", "accelerate", "lightning", "llama-factory", "axolotl")
TOKEN = "a-token-for-tests"


def read_json(path):
    return json.loads(Path(path).read_text())


def stored(release, name):
    """Gives what the release answered, from one of the JSON files beside its project."""
    return read_json(RELEASED / release / f"{name}.json")


def copy_project(release, folder):
    """Copies the release's job files and run folders, as if they had been made in the copy, and gives its path."""
    project = shutil.copytree(RELEASED / release / "project", folder / release)
    for path in project.glob("runs/**/*"):
        if path.is_file():
            path.write_text(path.read_text().replace(STORED_PROJECT, str(project)))
    dump = project / "runs/service/service.sql"
    with contextlib.closing(sqlite3.connect(dump.with_suffix(".db"))) as database:
        database.executescript(dump.read_text())
    dump.unlink()
    return project


def use_installed_versions(run_folder):
    """Rewrites the library versions in a copied run, because a run resumes only under the versions that it had."""
    for path in run_folder.rglob("*.json"):
        text = path.read_text()
        for name in ("deepspeed", "torch", "transformers"):
            text = re.sub(rf'"{name}": ?"\d[^"]*"', f'"{name}": "{importlib.metadata.version(name)}"', text)
        path.write_text(text)


def assert_kept(now, before, where="the answer"):
    """Asserts that all of `before` is in `now`. A mapping may have gained keys, at any depth."""
    if isinstance(before, dict):
        assert isinstance(now, dict), f"{where} was a mapping, and is {now!r}"
        for key, value in before.items():
            assert key in now, f"{where} has lost {key!r}"
            assert_kept(now[key], value, f"{where}[{key!r}]")
    elif isinstance(before, list):
        assert isinstance(now, list) and len(now) == len(before), f"{where} was {before!r}, and is {now!r}"
        for position, value in enumerate(before):
            assert_kept(now[position], value, f"{where}[{position}]")
    elif isinstance(before, float):
        is_close = isinstance(now, int | float) and abs(now - before) <= 1e-9 * abs(before)
        assert is_close, f"{where} was {before!r}, and is {now!r}"
    else:
        assert now == before, f"{where} was {before!r}, and is {now!r}"


def command_line(*arguments):
    """Runs `autotune ARGUMENTS` in this process, and gives its exit status and its standard output."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    own_arguments, output, status = sys.argv, io.StringIO(), 0
    sys.argv = ["autotune", *map(str, arguments)]
    try:
        with contextlib.redirect_stdout(output):
            main()
    except SystemExit as ending:
        status = ending.code or 0
    finally:
        sys.argv = own_arguments
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return status, output.getvalue()


def wait_until(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)


@contextlib.contextmanager
def serving(folder):
    """Starts `autotune serve` on the folder, and gives its process and a client that has its token."""
    command = [sys.executable, "-m", "autotune", "serve", "--port", "0", "--out", str(folder)]
    environment = os.environ | {"AUTOTUNE_TOKEN": TOKEN}
    with subprocess.Popen(command, cwd=folder.parent, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            address = re.search(r"http://127\.0\.0\.1:\d+", process.stdout.readline())
            assert address, "the service did not start"
            with httpx.Client(base_url=address[0], headers={"Authorization": f"Bearer {TOKEN}"}, timeout=60) as client:
                yield process, client
        finally:
            process.terminate()


def repeat_trial(trial_file):
    """Repeats a trial of one rank by hand, with the variables that torchrun would set, and gives what it reports."""
    variables = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    command = [sys.executable, "-m", "autotune.training.rank", str(trial_file)]
    ended = subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(ended.stdout.splitlines()[-1])


def describe_answer(result):
    """Gives what a user takes from a run."""
    content = result.to_dict()
    return {
        "headline": repr(result).removeprefix(f"<Result of {result.folder}: ").removesuffix(">"),
        "status": result.status,
        "knobs": result.knobs,
        "ds_config": result.ds_config,
        "speed_up": content["speed_up"],
        "best": {key: content["best"][key] for key in ("number", "tokens_per_s", "peak_bytes", "confirmed")},
        "baseline": {key: content["baseline"][key] for key in ("number", "status", "tokens_per_s")},
        "trials": [[record["number"], record["status"]] for record in content["trials"]],
    }


def assert_same_answer(result, before):
    if not any(status in ("ok", "slow") for _, status in before["trials"][1:]):
        # Release 0.1.0 said this even where nothing else had been measured.
        corrected = before["headline"].replace("nothing clearly beat it", "no other config was measured")
        before = before | {"headline": corrected}
    assert_kept(describe_answer(result), before, result.folder.name)
    assert result.ds_config == before["ds_config"], "a further key would change how the winner trains"


def rebuild_from_records(job_file):
    """Removes a run's outputs, and starts it again with no time, so that it writes them from its records."""
    folder = Path(yaml.safe_load(Path(job_file).read_text())["out"])
    for name in ("result.json", "ds_config.json", "trials.csv"):
        (folder / name).unlink(missing_ok=True)
    return autotune.tune(job_file, time=NO_TIME, quiet=True)


def describe_export(folder):
    """Gives an export's settings as data, and the public functions of its Python files. Prose is left out."""
    described = {}
    for path in sorted(folder.glob("[!.]*")):
        text = path.read_text().replace(str(Path.cwd()), STORED_PROJECT)
        if path.suffix == ".json":
            described[path.name] = json.loads(text)
        elif path.suffix == ".yaml":
            described[path.name] = yaml.safe_load(text)
        elif path.suffix == ".py":
            described[path.name] = describe_module(text)
        else:
            described[path.name] = {}
    return described


def describe_module(source):
    """Gives a module's public names, with the parameters of each function. It is parsed, and does not run."""
    names = {}
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.FunctionDef):
            names[statement.name] = describe_definition(statement.args)
        elif isinstance(statement, ast.ClassDef):
            names[statement.name] = {}
        elif isinstance(statement, ast.Assign):
            names[ast.unparse(statement.targets[0])] = {}
        elif isinstance(statement, ast.AnnAssign):
            names[ast.unparse(statement.target)] = {}
    return {name: described for name, described in names.items() if name.isidentifier() and name[0] != "_"}


def describe_definition(arguments):
    """Describes the parameters of a parsed function, by way of an empty function that has the same ones."""
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    arguments.defaults = [ast.Constant(ast.unparse(value)) for value in arguments.defaults]
    arguments.kw_defaults = [value and ast.Constant(ast.unparse(value)) for value in arguments.kw_defaults]
    return describe_function(eval(f"lambda {ast.unparse(arguments)}: None"))


def describe_function(function):
    """Gives how the function may be called. A further optional parameter at the end only adds a key."""
    parameters, required = {}, []
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        described = {"kind": parameter.kind.name}
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            described["position"] = position
        if parameter.default is not parameter.empty:
            described["default"] = str(parameter.default)
        elif parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            required.append(parameter.name)
        parameters[parameter.name] = described
    return {"parameters": parameters, "required": required}


def describe_python_api():
    described = {}
    for name in autotune.__all__:
        value = getattr(autotune, name)
        if inspect.isclass(value):
            described[name] = describe_class(value)
        elif callable(value):
            described[name] = describe_function(value)
    return described


def describe_class(kind):
    members = {}
    for name, member in inspect.getmembers(kind):
        if name.startswith("_") or hasattr(Exception, name):
            continue
        members[name] = describe_function(member) if inspect.isfunction(member) else "attribute"
    built_in_bases = {base.__name__: True for base in kind.__mro__ if base.__module__ == "builtins"}
    return {"members": members, "built_in_bases": built_in_bases}


def describe_commands():
    """Gives each command's arguments, and its options with the forms of their values, as `--help` shows them."""
    listing = command_line("--help")[1].partition("Commands:")[2]
    return {name: describe_help(command_line(name, "--help")[1]) for name in re.findall(r"^  (\w+)", listing, re.M)}


def describe_help(text):
    usage = text.partition("\n\n")[0]
    arguments = re.findall(r"[A-Z][\w.]+", usage.removeprefix("Usage:").replace("[OPTIONS]", ""))
    options = {}
    for names, metavar in re.findall(r"^  (-[\w-]+(?:, -[\w-]+)*)(?: (\S+))?", text, re.M):
        for name in names.split(", "):
            options[name] = {"takes_a_value": bool(metavar), "forms": dict.fromkeys(metavar.split("|"), True)}
    return {"arguments": {name: position for position, name in enumerate(arguments)}, "options": options}


def describe_routes(openapi):
    """Gives each route's parameters, and the status and the fields of its answer."""
    routes = {}
    for path, methods in openapi["paths"].items():
        for method, route in methods.items():
            status = min(route["responses"])
            schema = route["responses"][status].get("content", {}).get("application/json", {}).get("schema", {})
            routes[f"{method.upper()} {path}"] = {
                "parameters": {parameter["name"]: parameter["in"] for parameter in route.get("parameters", [])},
                "status": status,
                "fields": fields_of(schema, openapi),
            }
    return routes


def fields_of(schema, openapi):
    """Gives the names of a schema's fields, each with the fields within it."""
    if "$ref" in schema:
        return fields_of(openapi["components"]["schemas"][schema["$ref"].rpartition("/")[2]], openapi)
    if "items" in schema:
        return fields_of(schema["items"], openapi)
    fields = {name: fields_of(field, openapi) for name, field in schema.get("properties", {}).items()}
    for alternative in schema.get("anyOf", []):
        fields |= fields_of(alternative, openapi)
    return fields


def job_schema_in(openapi):
    return openapi["paths"]["/jobs"]["post"]["requestBody"]["content"]["application/json"]["schema"]


def default_folder(arguments):
    """Gives the name of the folder that a command without `--out` makes under runs/, and removes that folder."""
    before = set(Path("runs").glob("*"))
    command_line(arguments[0], "--time", NO_TIME, *arguments[1:])
    made = set(Path("runs").glob("*")) - before
    assert len(made) == 1, f"`autotune {' '.join(arguments)}` made {len(made)} folders"
    folder = made.pop()
    shutil.rmtree(folder)
    return folder.name


def check_same_answers(tmp_path):
    """Asserts that each stored run, rebuilt from its records, has the headline, winner and speed-up that it had."""
    for release in RELEASES:
        with contextlib.chdir(copy_project(release, tmp_path / "answers")):
            answers = stored(release, "answers")
            for job_file, before in answers["rebuilt"].items():
                assert_same_answer(rebuild_from_records(job_file), before)
            for folder, before in answers["loaded_without_result"].items():
                Path(folder, "result.json").unlink(missing_ok=True)
                assert_same_answer(autotune.load(folder), before)


def check_same_default_folders(tmp_path):
    """Asserts that each stored command still finds the folder that it had, so that it resumes there."""
    for release in RELEASES:
        with contextlib.chdir(copy_project(release, tmp_path / "default_folders")):
            before = stored(release, "default_folders")
            now = {command: default_folder(command.split()) for command in before}
            assert_kept(now, before, "the default folders")
