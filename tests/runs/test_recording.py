import json
import os
import subprocess

import pytest

from tests.runs.conftest import DECLARED
from tests.support.slurm import with_pretend_slurm
from torchkiln.runs import digests
from torchkiln.runs.masking import find_secrets
from torchkiln.runtime.library import call_record_library
from torchkiln.system.files import sha256_file

TOKEN = "hf_" + "aB3" * 10


@pytest.mark.slow
def test_a_run_is_found_from_a_file_that_was_moved(author):
    author("run", "--", "true")
    assert author.json("runs") == {"runs": []}
    first = author.record()
    written = (author.folder / "result/sum.json").rename(author.folder.parent / "renamed")
    [run] = author.json("runs", written)["runs"]
    assert (run["id"], run["state"], run["command"]) == (first, "COMPLETED", ["python", "main.py"])
    assert json.loads(written.read_text())["run"] == first
    assert run["outputs"] == {"result/sum.json": sha256_file(written)}
    assert list(run["inputs"]) == ["data"]
    assert run["hardware"]["node"] == os.uname().nodename
    assert run["commit"] == author.shell("git", "rev-parse", "HEAD").stdout.strip()
    assert author.json("runs", "main.py", code=2) == {"runs": []}

    author.write("helper.py", "FACTOR = 2\n")
    author.write("data/numbers.txt", "5\n")
    second = author.record(*DECLARED, "--env", "SHIFT=1", "--", "python", "main.py", "--fast", OMP_NUM_THREADS="7")
    found = {(each["kind"], each["name"]) for each in author.json("runs", first[:6], second)["differences"]}
    assert found == {
        *(("code", "helper.py"), ("arguments", "command"), ("variables", "SHIFT"), ("inputs", "data")),
        *(("hardware", "threads"), ("outputs", "result/sum.json")),
    }
    assert "+FACTOR = 2" in author("runs", first, second).stdout
    assert [line.split()[0] for line in author("runs").stdout.splitlines()] == ["run", first, second]


@pytest.mark.slow
def test_settings_declare_data_and_code_is_stored_once(author):
    author.write("torchkiln.toml", 'reads = ["data"]\nwrites = "result"\n')
    author.record("--", "python", "main.py")
    stored = author.snapshot(".runs/objects")
    failed = author.record("--", "sh", "-c", "exit 9", code=9)
    assert author.snapshot(".runs/objects") == stored
    [run] = author.json("runs", failed)["runs"]
    assert (run["state"], run["exit_code"], run["outputs"]) == ("FAILED", 9, {})
    assert "does not exist" in author("run", "--reads", "nowhere", "--", "true", code=2).stderr
    assert "lies in the input" in author("run", "--writes", "data/new", "--", "true", code=2).stderr

    (author.folder / f".runs/{failed}.json").write_text("{")
    assert failed in author("runs").stderr
    assert "not valid JSON" in author("runs", failed, code=2).stderr


@pytest.mark.slow
def test_a_record_holds_no_secret(author):
    author.write("torchkiln.toml", '[env]\nWANDB_API_KEY = "in-the-settings"\n')
    author.write("login.py", f"TOKEN = {TOKEN!r}\n")
    check = '[ "$DB_PASSWORD $WANDB_API_KEY $2" = "$EXPECTED" ]'
    shell = {"EXPECTED": "on-the-flag in-the-settings in-the-command", "AWS_SECRET_ACCESS_KEY": "in-the-shell"}
    command = ("sh", "-c", check, "sh", "--password", "in-the-command")
    run = author.record("--record", "--env", "DB_PASSWORD=on-the-flag", "--", *command, **shell)
    with_pretend_slurm(author)("submit", "--no-check", "--env", "DB_PASSWORD=on-the-flag", "--", *command, **shell)
    stored = b"".join(author.snapshot(".runs").values()).decode(errors="replace")
    assert [each for each in (TOKEN, "in-the-shell", *shell["EXPECTED"].split()) if each in stored] == []
    assert "export PASSWORD" in author("replay", run, code=2).stderr
    given = {"DB_PASSWORD": "on-the-flag", "WANDB_API_KEY": "in-the-settings", "PASSWORD": "in-the-command"}
    author("replay", run, **shell, **given)


@pytest.mark.parametrize(
    "words", ["--max-tokens 512", "--pad-token [PAD]", "--tokenizer bert-base-uncased", "--sort-key validation_loss"]
)
def test_ordinary_options_are_not_taken_for_secrets(words):
    assert find_secrets({"MAX_TOKENS": "512"}, words.split()).masked(words) == words


def test_a_random_value_is_a_secret_whatever_its_name():
    env = {"LAB": "9f86d081884c7d659a2feaa0c55ad015", "NET": "resnet50_imagenet1k_v2", "DATA": "/data/imagenet21k"}
    assert find_secrets(env, ()).masked(env) == env | {"LAB": "<secret LAB>"}


def test_the_node_and_the_host_give_a_folder_the_same_digest(project):
    data = project.root / "data"
    (data / "deep").mkdir(parents=True)
    for name in ("a b", "Z", "deep/é", "back\\slash", "line\nbreak", "deep.txt", os.fsdecode(b"\xff")):
        (data / name).write_bytes(os.fsencode(name))
    (data / "link").symlink_to("deep")
    (data / "broken").symlink_to("nowhere")
    for path in (data, data / "Z"):
        assert digests.combined(digests.file_digests(project, path)) == call_record_library("kiln_digest", path)


def test_an_input_is_hashed_again_only_if_it_has_changed(project, monkeypatch):
    path, read = project.root / "input", []
    path.write_text("one")
    monkeypatch.setattr(digests, "_is_settled", lambda *_: True)
    monkeypatch.setattr(digests, "read_chunks", lambda each: [read.append(each) or each.read_bytes()])
    first = digests.file_digests(project, path)
    assert (digests.file_digests(project, path), len(read)) == (first, 1)
    edit = 'sleep 0.05; cp -p "$0" "$0.old"; printf two >"$0"; touch -r "$0.old" "$0"'
    subprocess.run(["sh", "-c", edit, path], check=True)
    assert digests.file_digests(project, path) == {"": sha256_file(path)}
