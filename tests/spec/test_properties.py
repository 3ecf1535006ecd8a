"""Seeded property tests of the readers."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.user import REPOSITORY
from torchkiln.spec.loader import load_spec
from torchkiln.system.errors import InputError

SAMPLES = [path.read_text() for path in sorted((REPOSITORY / "tests/cases/spec").glob("*/*.*"))]

names = st.from_regex(r"zz[a-z]{1,6}(-[a-z]{1,4})?", fullmatch=True)
versions = st.lists(st.integers(0, 30), min_size=1, max_size=3).map(lambda parts: ".".join(map(str, parts)))
pins = st.dictionaries(names, st.tuples(st.sampled_from(["==", ">=", "<", "!="]), versions), min_size=1, max_size=8)
savings = st.tuples(
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]),
    st.sampled_from(["\n", "\r\n", "\r", " \n", "  # café\n", "\n\n"]),
)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spec")

    def load(content):
        (folder / "spec").write_bytes(content)
        return load_spec(folder, folder / "spec")

    return load


def in_every_format(lines):
    yield "".join(f"{line}\n" for line in lines)
    yield "dependencies:\n  - pip:\n" + "".join(f"    - {line}\n" for line in lines)
    yield (
        "[project]\ndependencies = [\n"
        + "".join(f"  {json.dumps(line, ensure_ascii=False)},\n" for line in lines)
        + "]\n"
    )


@given(pins=pins, saving=savings, space=st.sampled_from(["", " ", "\u00a0"]), case=st.sampled_from([str, str.upper]))
def test_neither_format_nor_saving_changes_the_meaning(read, pins, saving, space, case):
    plain = [f"{name}{operator}{version}" for name, (operator, version) in pins.items()]
    typed = [space.join((case(name), *pin)) for name, pin in pins.items()]
    digest = read("\n".join(plain).encode()).digest
    for text in in_every_format(typed):
        spec = read(text.replace("\n", saving[1]).encode(saving[0]))
        assert [str(item) for item in spec.pip] == plain
        assert spec.digest == digest


@given(
    text=st.sampled_from(SAMPLES),
    edits=st.lists(
        st.tuples(st.integers(0, 500), st.integers(0, 6), st.text("[]{}:=@#;-*&!|<>,.'\"\\/ \n+a1", max_size=4))
    ),
)
def test_a_damaged_file_is_read_or_refused_with_a_remedy(read, text, edits):
    for position, length, inserted in edits:
        at = position % (len(text) + 1)
        text = text[:at] + inserted + text[at + length :]
    try:
        outcome = read(text.encode()).digest
    except InputError as error:
        outcome = error.hint
    assert outcome


@given(content=st.binary(max_size=200))
def test_any_bytes_that_are_read_name_their_file(read, content):
    with suppress(InputError):
        assert read(content).label == "spec"
