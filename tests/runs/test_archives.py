import io
import re
import shutil
import tarfile
from textwrap import dedent

import pytest

from tests.runs.conftest import DECLARED
from tests.support.user import User, git_repository
from torchkiln.system.files import CHUNK, sha256_file

TOKEN = "hf_" + "aB3" * 10


@pytest.mark.slow
def test_an_archive_replays_with_an_empty_cache_and_no_network(author, tmp_path, toolchain):
    run, paper = author.record(), tmp_path / "paper.tar"
    made = author.json("archive", run, "--with-inputs", "--output", paper)
    author.write("main.py", "edited")
    (author.folder / "data/numbers.txt").touch()
    assert author.json("archive", "result/sum.json", run, "--with-inputs", "--output", paper) == made
    assert sha256_file(paper) == made["sha256"]
    assert "is in the way" in author("archive", run, "--output", "main.py", code=2).stderr
    author.folder.rename(tmp_path / "moved")

    reviewer = User(tmp_path / "empty", TORCHKILN_CACHE=tmp_path / "cache")
    assert "python main.py" in reviewer("replay", paper).stdout
    assert not list(reviewer.folder.iterdir())
    done = reviewer.shell("unshare", "--map-root-user", "--net", *reviewer.program, "replay", "--trust", paper)
    assert "came out the same in 1 file" in done.stdout
    assert not author.folder.exists()

    plain = User(tmp_path / "plain")
    plain.shell("tar", "xf", paper)
    plain.shell("sha256sum", "--check", "SHA256SUMS")
    commands = dedent(re.search(r"(?s)    mkdir .*?\n\n", (plain.folder / "README.md").read_text())[0])
    plain.shell("sh", "-ec", f'PATH="$PATH:{toolchain}"\n{commands}', APPTAINER_USERNS="1")
    assert '"value": 3.0' in (plain.folder / "code" / run / "result/sum.json").read_text()

    with paper.open("r+b") as file:
        file.seek(made["bytes"] // 2)
        file.write(b"damage")
        file.flush()
        assert "has another checksum" in reviewer("replay", "--trust", paper, code=2).stderr
        file.truncate()
    assert "is damaged" in reviewer("replay", paper, code=2).stderr
    paper.unlink()
    for name in ("empty", "cache", "plain", "moved"):
        shutil.rmtree(tmp_path / name)


@pytest.mark.slow
def test_an_archive_holds_no_secret(author, tmp_path):
    paper, given = tmp_path / "paper.tar", {"LAB_PASSWORD": "given-on-the-flag"}
    notebooks = {"login.ipynb": f'"{TOKEN}"', "printed.ipynb": '"given-on-the-flag"', "plain.ipynb": "{}"}
    git_repository(author.folder, notebooks | {"later.py": "KEY = 'exported-afterwards'"})
    author.write("data/notes.txt", " " * (CHUNK - 9) + TOKEN)
    writing = 'mkdir -p result; echo "[\\"$LAB_PASSWORD\\"]" >result/config.json; echo 1 >result/loss.json'
    run = author.record(*DECLARED, "--env", "LAB_PASSWORD=given-on-the-flag", "--", "sh", "-c", writing)
    said = author("archive", run, "--output", paper, **given, API_KEY="exported-afterwards").stderr
    with tarfile.open(paper) as tar:
        ours = {each.name: tar.extractfile(each).read() for each in tar if not re.match("images|toolchain", each.name)}
    secrets = f"{TOKEN}|given-on-the-flag|exported-afterwards".encode()
    assert [name for name, content in ours.items() if re.search(secrets, content)] == []
    assert {"plain.ipynb", "loss.json"} <= {name.rpartition("/")[2] for name in ours}
    left_out = set(re.findall(r"(\S+) may hold a secret", said))
    assert left_out == {"login.ipynb", "printed.ipynb", "later.py", "result/config.json"}
    paper.unlink()

    said = author("archive", run, "--with-inputs", "--output", paper, code=2).stderr
    assert "data/notes.txt may hold a secret" in said
    assert "export LAB_PASSWORD" in said
    assert not paper.exists()


@pytest.mark.slow
def test_an_image_whose_copy_of_the_project_has_a_secret_is_not_archived(author):
    git_repository(author.folder, {"login.ipynb": f'"{TOKEN}"'})
    author("build", "--flavor", "cpu", "--no-check", "--include-project")
    said = author("archive", author.record(), "--output", "paper.tar", code=2).stderr
    assert "the image's /opt/env/project/login.ipynb may hold a secret" in said


@pytest.mark.parametrize(
    ("names", "kind", "said"),
    [
        (["../escaped"], tarfile.REGTYPE, "leaves its folder"),
        (["code/../../escaped"], tarfile.REGTYPE, "leaves its folder"),
        (["TOP/escaped"], tarfile.REGTYPE, "leaves its folder"),
        (["code"], tarfile.SYMTYPE, "is a link"),
        (["code"], tarfile.LNKTYPE, "is a link"),
        (["a", "./a"], tarfile.REGTYPE, "has a twice"),
        (["a", "a/b"], tarfile.REGTYPE, "is damaged"),
        (["a"], tarfile.REGTYPE, "a has no checksum"),
    ],
)
def test_an_archive_with_such_members_is_refused(tmp_path, names, kind, said):
    user = User(tmp_path / "reviewer")
    with tarfile.open(tmp_path / "paper.tar", "w") as tar:
        tar.addfile(tarfile.TarInfo("SHA256SUMS"), io.BytesIO())
        for name in names:
            member = tarfile.TarInfo(name.replace("TOP", str(tmp_path)))
            member.type, member.linkname = kind, "" if kind == tarfile.REGTYPE else str(tmp_path)
            tar.addfile(member, io.BytesIO())
    assert said in user("replay", "--trust", "../paper.tar", code=2).stderr
    assert {path.name for path in tmp_path.rglob("*") if path.is_file()} == {"paper.tar", ".gitignore"}
