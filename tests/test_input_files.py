import contextlib
import hashlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune import BadInput
from autotune.inputs.command.script_files import scripts_digest
from autotune.inputs.job import read_job
from autotune.inputs.space_file import read_space
from autotune.inputs.text.files import read_json, read_text, read_yaml
from autotune.spec.units import format_size, parse_duration, parse_size


@pytest.mark.parametrize(
    ("text", "size"), [("40GiB", 40 << 30), ("500MB", 500_000_000), ("1.5 gib", 3 << 29), ("1e9B", 10**9)]
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(("text", "seconds"), [("90s", 90), ("30m", 1800), ("1h30m", 5400), ("0.5 hours", 1800)])
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@given(st.integers(1, 1 << 45))
def test_a_shown_size_can_be_typed_back(size):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.006)


@given(st.sampled_from(["memory", "time", "gpus", "set", "precision", "model"]), st.text(max_size=12))
def test_any_text_is_read_or_refused_by_its_key(key, text):
    try:
        assert getattr(read_job(None, {key: text}), key)
    except BadInput as error:
        assert str(error).startswith(f"{key}: ")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_job_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    text = "# café\nseq_len: '512'\nglobal_batch: 064\nset:\n\treduce_bucket_size: 5e8\n\toffload_param: off\n"
    (tmp_path / "job.yaml").write_bytes(text.replace("\n", newline).encode(encoding))
    job = read_job(tmp_path / "job.yaml", {})
    assert (job.seq_len, job.global_batch) == (512, 64)
    assert job.set == {"reduce_bucket_size": 500_000_000, "offload_param": "none"}


WIDE_ENCODINGS = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


def saved_forms(text):
    """Gives the text's bytes in every encoding that is read and can hold it, with and without a byte-order mark."""
    forms = [(mark + text).encode(encoding) for encoding in ["utf-8", *WIDE_ENCODINGS] for mark in ("", "\ufeff")]
    with contextlib.suppress(UnicodeEncodeError):
        forms.append(text.encode("cp1252"))
    return forms


@pytest.mark.parametrize("value", ["x", "é", "données/été", "€5", "©", "ÀÉÎ", "“q”", "模型", "😀", "~{ab~}", "+AGE-"])
def test_a_value_in_a_short_file_is_never_mangled(tmp_path, value):
    """Libraries that guess the encoding by statistics misread several of these."""
    path = tmp_path / "file"
    for raw in saved_forms(f"out: /{value}"):
        path.write_bytes(raw)
        assert read_job(path, {}).out == f"/{value}", raw
    for raw in saved_forms(f'{{"a":"{value}"}}'):
        path.write_bytes(raw)
        assert read_json(path) == {"a": value}, raw


@pytest.mark.parametrize("text", ["", "{}", "# coding: cp1252\nout: é\n", "# <meta charset='utf-16'>\nout: é\n"])
def test_what_a_file_says_does_not_change_how_it_is_decoded(tmp_path, text):
    for raw in saved_forms(text):
        (tmp_path / "file").write_bytes(raw)
        assert read_text(tmp_path / "file") == text, raw


@pytest.mark.parametrize(
    ("comment", "encoding"), [("設定、その一。", "shift_jis"), ("模型配置", "gbk"), ("Ťažký", "cp1250")]
)
def test_a_comment_in_another_encoding_does_no_harm(tmp_path, comment, encoding):
    (tmp_path / "job.yaml").write_bytes(f"# {comment}\nseq_len: 8\n".encode(encoding))
    assert read_job(tmp_path / "job.yaml", {}).seq_len == 8


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
def test_a_commands_files_have_the_first_releases_digest(tmp_path, monkeypatch, encoding):
    monkeypatch.chdir(tmp_path)
    files = {
        "train.py": b"print()",
        "launch.yaml": "# café\ndeepspeed_config_file: ds.json\nother: été.json\n".encode(encoding),
        "ds.json": '{"zero_optimization": {}}'.encode(encoding),
        "été.json": b'{"train_batch_size": 8}',
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    if not encoding.startswith("utf-8"):
        del files["été.json"]  # such a name is followed only from UTF-8
    digests = " ".join(hashlib.sha256(content).hexdigest() for content in files.values())
    command = ["accelerate", "launch", "--config_file", "launch.yaml", "train.py"]
    assert scripts_digest(command) == hashlib.sha256(digests.encode()).hexdigest()


def test_options_win_over_the_file_and_paths_are_found_beside_it(tmp_path):
    (tmp_path / "ds.json").write_text("{}")
    (tmp_path / "job.yaml").write_text("seq_len: 8\nbase: ds.json\nset: {zero_stage: 1, compile: true}")
    job = read_job(tmp_path / "job.yaml", {"seq_len": "16", "set": ["zero_stage=2"]})
    assert (job.seq_len, job.set, job.base) == (16, {"zero_stage": 2, "compile": True}, str(tmp_path / "ds.json"))


def test_a_config_may_have_comments_and_trailing_commas(tmp_path):
    (tmp_path / "ds.json").write_text('// mine\n{"a": 1, # why\n "b": [1, 2,],}')
    assert read_json(tmp_path / "ds.json") == {"a": 1, "b": [1, 2]}


BOMB = "a0: &a0 [x, x, x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}, *a{n}]\n" for n in range(14))
MERGE_BOMB = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(12))
TEXT_BOMB = f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 10_000}]"


def test_merge_keys_may_be_overridden(tmp_path):
    (tmp_path / "file").write_text("a: &a {x: 1, y: 1}\nb: &b {<<: *a, y: 2}\nc: {<<: *b}")
    assert read_yaml(tmp_path / "file").content["c"] == {"x": 1, "y": 2}


def test_a_tab_among_spaces_has_the_only_width_that_makes_sense(tmp_path):
    (tmp_path / "file").write_text("set:\n  zero_stage: 3\n\tcompile: true\n")
    assert read_yaml(tmp_path / "file").content == {"set": {"zero_stage": 3, "compile": True}}


def test_a_space_reads_the_same_however_it_is_spelt_and_errors_have_a_line(tmp_path):
    path = tmp_path / "space.yaml"
    path.write_bytes("knobs:\r\n\tmicro_batch: Auto\r\n\treduce_bucket_size: [5e8, '1000']\r\n".encode("utf-16"))
    assert read_space(str(path)) == {"micro_batch": ["auto"], "reduce_bucket_size": [500_000_000, 1000]}
    path.write_text("knobs:\n  zero_stage: [3]\n  microbatch: [1]\n")
    with pytest.raises(BadInput, match=r"space.yaml, line 3: .*'micro_batch'"):
        read_space(str(path))


@pytest.mark.parametrize(
    ("read", "text", "complaint"),
    [
        (read_yaml, "a: 1\nb: [\n", "line 3"),
        (read_yaml, "a: 1\na: 2\n", "line 2.*'a' is given twice"),
        (read_yaml, "", "is empty"),
        (read_yaml, "a:\n  b:\n\tc: 1\n", "line 3.*how wide a tab is"),
        (read_yaml, "```yaml\na: 1\n```", "Markdown"),
        (read_yaml, BOMB, "aliases"),
        (read_yaml, MERGE_BOMB, "aliases"),
        (read_yaml, TEXT_BOMB, "aliases"),
        (read_yaml, "a: " + "[" * 100_000, "nested"),
        (read_yaml, f"a: [{'1, ' * 1_000_000}]", "more than 200,000 values"),
        (read_json, f'{{"a": [{"1, " * 1_000_000}]}}', "more than 200,000 values"),
        (read_yaml, "a: &a [*a]", "nested"),
        (read_json, "zero_stage: 3\n", "must be a JSON object"),
        (read_json, '{"a": 1, "a": 2}', "'a' is given twice"),
        (read_json, '{"a": 1,\n "b" 2}', "line 2"),
        (read_json, '{"a":' * 5000, "nested"),
        (read_json, json.dumps({"a": "x" * (5 << 20)}), "larger than"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_broken_file_is_refused_by_name(tmp_path, read, text, complaint):
    (tmp_path / "file").write_text(text)
    with pytest.raises(BadInput, match=f"file.*{complaint}"):
        read(tmp_path / "file")
