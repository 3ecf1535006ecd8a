"""Every command that a page, a hint or a help text shows is accepted, and every link leads somewhere."""

import ast
import re
import shlex

import pytest

from tasks import namespace
from tests.support.user import REPOSITORY
from torchkiln.cli.program import KilnProgram

PAGES = [*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md"), *REPOSITORY.glob("containers/*/README.md")]
SOURCES = [*REPOSITORY.glob("src/**/*.py"), *REPOSITORY.glob("bench/**/*.py"), REPOSITORY / "tasks.py"]
NAMES = "|".join(namespace.task_names)
# A command runs to the end of its line, or to where a sentence or the shell takes over.
COMMAND = re.compile(
    rf"(?:(?<![\w/-])torchkiln|\./run|\binvoke) ((?:{NAMES})(?![\w-]).*?)(?=$|[`;]|[,.] |\.$| [#(|>&]|\)| or )"
)


class Parser(KilnProgram):
    def execute(self):
        assert len(self.tasks) == 1


def texts_of(path):
    """Yield a page's lines, or the lines of a module's strings, with a word for each value that is filled in."""
    if path.suffix != ".py":
        yield from path.read_text().splitlines()
        return
    tree = ast.parse(path.read_text())
    parts = {id(part) for node in ast.walk(tree) if isinstance(node, ast.JoinedStr) for part in node.values}
    for node in ast.walk(tree):
        if isinstance(node, ast.JoinedStr):
            yield from "".join(map(filled_in, node.values)).splitlines()
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and id(node) not in parts:
            yield from node.value.splitlines()


def filled_in(part):
    if isinstance(part, ast.Constant):
        return part.value
    return "" if re.search("option|flag", ast.unparse(part.value)) else "VALUE"


@pytest.mark.parametrize(
    "files", [PAGES, SOURCES, list(REPOSITORY.glob("src/**/*.sh"))], ids=["pages", "hints", "bash"]
)
def test_every_command_is_accepted(files, capsys):
    shown = {found[1]: path.name for path in files for text in texts_of(path) for found in COMMAND.finditer(text)}
    assert shown
    refused = {}
    for command, file in shown.items():
        words = shlex.split(command.partition(" -- ")[0].rstrip('\\"'))
        try:
            Parser(namespace=namespace).run(["torchkiln", *words])
        except SystemExit as stop:
            said = capsys.readouterr().err
            # A sentence may name a command or an option without its values, and a hint may fill in an option's name.
            is_a_mention = " needs " in said and (len(words) == 1 or words[-1].startswith("--"))
            if stop.code and not (is_a_mention or "--VALUE" in words):
                refused[f"{file}: {command}"] = said
    assert not refused, "\n".join(map(str, refused.items()))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_option_that_stands_beside_a_commands_name_exists(page):
    for name, rest in re.findall(rf"`({NAMES}) ([^`]*)`", page.read_text()):
        known = {"help", *(argument.name.replace("_", "-") for argument in namespace[name].get_arguments())}
        assert set(re.findall(r"(?<![=\w])--([a-z][\w-]*)", rest.partition(" -- ")[0])) <= known, f"{name} {rest}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
