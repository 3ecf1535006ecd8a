import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.dockerfile.cases import CASES
from tests.support.user import REPOSITORY, TORCHKILN
from torchkiln.dockerfile import quoting
from torchkiln.dockerfile.context import Context, parse_rules
from torchkiln.dockerfile.convert import convert_file, convert_text, unresolved
from torchkiln.dockerfile.syntax import parse_dockerfile
from torchkiln.dockerfile.words import DeferredExpansion, Value, expand, literal
from torchkiln.system.errors import InputError
from torchkiln.system.files import write_atomic

TRAPS = [
    "{{ x }}",
    "{{{",
    "\n%post",
    "\n  %a",
    "\nBootstrap: x",
    "'",
    '"',
    "$a",
    "`",
    "\\",
    " ",
    "\n",
    "a",
    "é",
    "#",
    "}",
]
texts = st.lists(st.sampled_from(TRAPS), max_size=8).map("".join)


def convert(text, **options):
    return convert_text(text, "Dockerfile", Context(CASES / "basic"), unresolved, {}, **options)


def shell_value(word):
    return subprocess.run(["sh", "-c", f"printf %s {word}"], capture_output=True, text=True, check=True, env={}).stdout


@given(pieces=st.lists(texts, min_size=1, max_size=3))
def test_quoted_text_survives_both_apptainer_and_the_shell(pieces):
    text = "".join(pieces)
    default = Value((DeferredExpansion("UNSET", None, ":-" + quoting.double_quote(text)),)).shell()
    for word in (quoting.quote(text), quoting.quote_pieces(pieces), default):
        assert shell_value(word) == text
        assert not re.search(r"(?im)\{\{|^\s*%|bootstrap:", f"x {word}\n{quoting.comment(text)}")


@given(words=st.lists(st.from_regex(r"[a-z=%{&]{1,5}", fullmatch=True), min_size=1, max_size=6), data=st.data())
def test_continuations_comments_and_blank_lines_change_nothing(words, data):
    gaps = st.sampled_from([" ", " \\\n", " \\  \n", " \\\n# note \\\n", "\\\n\n ", " \\\n  # note\n"])
    [run] = parse_dockerfile("run" + "".join(data.draw(gaps) + word for word in words), "f").instructions
    assert (run.keyword, run.text.split(), run.origin.line) == ("RUN", words, 1)


@given(
    text=st.sampled_from([path.read_text() for path in sorted(CASES.glob("*/Dockerfile"))]),
    edits=st.lists(st.tuples(st.integers(0, 500), st.integers(0, 6), st.text("[]{}:=@#$-*<,.'\"\\/ \na1", max_size=4))),
)
def test_a_damaged_dockerfile_is_converted_or_refused_with_a_remedy(text, edits):
    for position, length, inserted in edits:
        at = position % (len(text) + 1)
        text = text[:at] + inserted + text[at + length :]
    try:
        outcome = convert(text).definition
    except InputError as error:
        outcome = error.hint
    assert outcome


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tree")
    for name in ("a/b/c.py", "a/.x", "b/a", "c.py", "a+b/(c)"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


@given(lines=st.lists(st.from_regex(r"!?/?((a|b|\*|\*\*|[ab]\?|\[a-b\]|\*\.py|a\+b|\(c\))/?){1,3}", fullmatch=True)))
def test_find_and_python_ignore_the_same_files(tree, lines):
    context = Context(tree, parse_rules(lines))
    script = f"find . -regextype posix-extended ! -path . {context.find_expression()} -o -type f -print"
    found = subprocess.check_output(["sh", "-c", script], cwd=tree, text=True).split()
    files = [os.path.relpath(path, tree) for path in tree.rglob("*") if path.is_file()]
    assert sorted(found) == sorted(f"./{name}" for name in files if not context.ignores(name))


@pytest.mark.parametrize(
    ("word", "value"),
    [
        ("${V%.*}-${V##*.}-${V#*.}-${V%%.*}", "12.1-105-1.105-12"),
        ("${V/./_} ${V//./}", "12_1.105 121105"),
        ("${E:-a}${E-b}${U-c}${E+d}${E:+e}${U:-${V:+f}}", "acdf"),
        (r"""'$V'\$V"\$V\n"$""", r"$V$V$V\n$"),
    ],
)
def test_expansion(word, value):
    assert expand(word, {"V": literal("12.1.105"), "E": literal("")}.get, "\\").text == value


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("RUN --mount=type=ssh git clone x", "has no equivalent"),
        ("RUN --security=insecure true", "has no equivalent"),
        ("ADD --parents a b", "has no equivalent"),
        ("ADD https://h.example/r.git /r", "git repository"),
        ("FROM --platform=linux/arm64 b", "cannot be built here"),
        ("FROM b:${TAG}", "not an image's name"),
        ("COPY $SOMEWHERE /x", "could not be looked up"),
        *((line, "depends on the WORKDIR") for line in ("COPY a.txt .", "WORKDIR sub", "RUN ./run.sh", "RUN pwd")),
        *((line, "depends on the WORKDIR") for line in ("RUN pip install -e .", "RUN git clone x", "RUN ls > out")),
        ("COPY --from=0 a b", "depends on itself"),
        ("ENV a.b=1", "cannot set a variable"),
        ('ENV A="open', "is missing"),
        ("RUN <<END", "never ends"),
        ("apt-get install x", "unknown instruction"),
    ],
)
def test_what_would_differ_is_refused_with_its_line(line, cause):
    with pytest.raises(InputError, match=rf"{cause}.* \(Dockerfile:2\)"):
        convert(f"FROM a\n{line}\n")


@pytest.mark.parametrize(
    "step", ["apt-get install -y git 2>&1", "cd /opt && ./go", ". /etc/profile; pip install 'a >=1'", "git clone x /x"]
)
def test_a_step_with_no_relative_path_needs_no_workdir(step):
    assert "so RUN starts in /" in convert(f"FROM a\nRUN {step}\n").warnings[0]


def test_a_secret_argument_is_left_to_the_build(user):
    user.write("Dockerfile", "FROM a\nARG INDEX\nARG CUDA\nRUN pip install x\n")
    given = [f"--build-arg={each}" for each in ("INDEX=https://me:hush@h/", "http_proxy=http://me:hush@p", "CUDA=12")]
    done = user("convert", "Dockerfile", "--offline", *given)
    assert "hush" not in done.stdout + done.stderr
    assert "export CUDA=12" in done.stdout
    assert "export BUILD_ARG_INDEX for" in done.stderr
    user.write("Dockerfile", "FROM a\nARG INDEX\nENV PIP_INDEX_URL=${INDEX}\n")
    assert "ENV would write it down (Dockerfile:3)" in user("convert", ".", "--offline", *given, code=2).stderr


@pytest.mark.parametrize("program", [TORCHKILN, [sys.executable, "-m", "invoke", "--search-root", REPOSITORY]])
def test_an_ascii_locale_damages_no_text(user, program):
    user.write("Dockerfile", "FROM a\nENV GREETING=héllo\n")
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert "héllo" in user.shell(*program, "convert", user.folder / "Dockerfile", "--offline", **ascii_only).stdout


def test_a_backslash_quotes_a_here_document():
    [run] = parse_dockerfile("RUN cat <<\\EOF\n$x\nEOF\n", "f").instructions
    assert [(each.name, each.content, each.expands) for each in run.heredocs] == [("EOF", "$x\n", False)]


def test_what_is_harmless_is_a_warning_with_its_line():
    warnings = convert("FROM a\nEXPOSE 1\nHEALTHCHECK CMD x\nUSER u\nCOPY gone /\n").warnings
    assert sorted(warning[-2] for warning in warnings) == list("2345")


def test_a_plain_dockerfile_keeps_its_comments_and_gets_few_helpers():
    definition = convert("# Tools\nFROM a\n\n# For {{ plots }}\nRUN pip install \\\n    matplotlib\n").definition
    step = "run Dockerfile:5 /bin/sh -c 'pip install '\\\n'    matplotlib'\n"
    assert "# Tools\n\n# For {\\{ plots }}\n" + step in definition
    assert re.findall(r"(?m)^(\w+)\(\)", definition) == ["kiln_begin", "kiln_is_mounted", "kiln_step", "run"]


@pytest.mark.parametrize(
    ("line", "warned"),
    [
        *((line, True) for line in ("RUN pip install --user x", "RUN echo a >> ~/.bashrc", "ENV PATH=/root/bin:$PATH")),
        *((line, True) for line in ("RUN bash Miniconda3.sh -b", "COPY a /home/me/a", "RUN sh x -p $HOME/conda")),
        *((line, False) for line in ("RUN pip install x~=1 && rm -rf ~/.cache", "RUN bash conda.sh -b -p /opt/conda")),
        ("RUN --mount=type=cache,target=/root/.cache/pip pip install x", False),
    ],
)
def test_a_step_that_uses_the_home_folder_is_named(line, warned):
    assert bool(re.search(r"home folder.*\(Dockerfile:2\)", str(convert(f"FROM a\n{line}\n").warnings))) == warned


@pytest.mark.parametrize(
    ("line", "files", "start", "context", "warning"),
    [
        ("COPY . /app", [], ".", ".", ""),
        ("COPY . /app", [], "docker", "..", ""),
        ("COPY . /app", ["docker/entry.sh"], ".", ".", "may be . or docker"),
        ("COPY . /app", ["docker/entry.sh", ".dockerignore"], ".", ".", ""),
        ("COPY . /app", ["docker/entry.sh", "docker/.dockerignore"], ".", "docker", ""),
        ("COPY *.txt /app/", ["a.txt"], ".", ".", ""),
        ("COPY *.txt /app/", ["docker/a.txt"], ".", "docker", ""),
        ("COPY *.txt /app/", [], ".", ".", "*.txt matches nothing"),
    ],
)
def test_the_context_of_a_dockerfile_in_a_subfolder(project, line, files, start, context, warning):
    for name, text in {**dict.fromkeys([*files, "train.py"], ""), "docker/Dockerfile": f"FROM scratch\n{line}"}.items():
        write_atomic(project.root / name, text)
    project = replace(project, subfolder=Path(start))
    converted = convert_file(project, project.root / "docker/Dockerfile", unresolved, build_args={})
    assert project.label(converted.context.folder) == context
    said = converted.doubt + "".join(converted.warnings)
    assert warning in said if warning else not said


def test_the_command(user):
    user.write("docker/Dockerfile", "")
    (user.folder / "docker/Dockerfile").write_bytes("\ufeffFROM a\r\nCOPY src /src\r\nENV A='\u00a0b'\r\n".encode())
    user.write("src/x", "")
    assert "in the context folder: .\n" in user("convert", "docker", "--offline", "--output", "x.def").stderr
    assert "export A='\u00a0b'" in (user.folder / "x.def").read_text()
    user("convert", "docker", "--offline", "--output", "docker/Dockerfile", code=2)
    user.write("Dockerfile", "FROM a\nRUN true\n")
    done = user("convert", "Dockerfile", "--engine", "spython")
    assert "From: a" in done.stdout
    assert done.stderr.startswith("warning: spython")
