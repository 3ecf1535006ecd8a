"""The output of `conda list`: as a table, with --export, or with --explicit."""

import re

from torchkiln.spec.conda_syntax import parse_conda
from torchkiln.spec.model import Note
from torchkiln.spec.pip_syntax import parse_requirement
from torchkiln.spec.readers.context import ReadContext, Source
from torchkiln.spec.readers.local_project import add_absent_working_copy

_SIGNS = re.compile(
    r"^@EXPLICIT|^# Name +Version +Build|^ *[\w.-]+=[\w.+!*]+=[\w.*]+ *(#|$)",
    re.MULTILINE | re.IGNORECASE,
)
_TABLE_ROW = re.compile(r"([\w.-]+)\s+(\d\S*)\s+(\S+)(?:\s+(\S+))?")


def recognizes(source: Source) -> bool:
    if _SIGNS.search(text := source.text):
        return True
    # Without build strings it shows only in that every pin has a single equals sign.
    pins = re.findall(r"^ *[\w.-]+ *(=+)", text, re.MULTILINE)
    return bool(pins) and set(pins) == {"="} and not re.search(r"^ *-|://", text, re.MULTILINE)


def read(context: ReadContext, source: Source) -> None:
    document = context.document
    doubt = "" if _SIGNS.search(source.text) else ", going by its pins' single `=`; for pip, write `==`"
    document.notes.append(Note("read", source.label, f"it is a conda package list{doubt}"))
    for number, line in enumerate(source.text.split("\n"), 1):
        line, origin = re.sub(r"(^|\s)#.*", "", line).strip(), source.at(number)
        if not line or line.startswith("@"):
            continue
        context.check_size(origin)
        if row := _TABLE_ROW.fullmatch(line):
            line = f"{row[4] + '::' if row[4] else ''}{row[1]}={row[2]}={row[3]}"
        if from_pip := re.fullmatch(r"(?:pypi::)?([\w.-]+)=([^=]+)=(?:pypi_0|<pip>)", line, re.IGNORECASE):
            document.pip.append(parse_requirement(f"{from_pip[1]}=={from_pip[2]}", origin))
        elif line.endswith("=dev_0"):
            add_absent_working_copy(context, line.split("=")[0].rpartition("::")[2], origin)
        else:
            document.conda.append(parse_conda(line, origin))
