"""Run by an image's own Python, 3.7 or later: bytecode.py ROOT FOLDER.

Unlike compileall, it gives the same bytes at every run, and starts without importing anything large.
"""

import gc
import marshal
import os
import sys
from types import CodeType

MAGIC = sys.modules["_frozen_importlib_external"].MAGIC_NUMBER
# The header ties the bytecode to its source's time, which is 0 in an image. A file that is edited or bound over
# it has another, so the source wins; and unlike a hash, that costs an import no reading.
FLAGS_AND_TIME = bytes(8)
# No program has a tuple that starts with this many Nones. marshal writes each as one N.
MARK = 300


def by_address(value: object) -> bool:
    if isinstance(value, (tuple, frozenset)):
        return any(map(by_address, value))
    return value is None or value is Ellipsis


def with_ordered_sets(value: object) -> object:
    """Return the value with its sets in a fixed order. Before 3.11, that order depends on None's address."""
    if isinstance(value, frozenset) and by_address(value):
        return (None,) * MARK + tuple(sorted(value, key=repr))
    if isinstance(value, CodeType):
        constants = tuple(map(with_ordered_sets, value.co_consts))
        if any(new is not old for new, old in zip(constants, value.co_consts)):
            return value.replace(co_consts=constants)
    return value


def parts_of(value: object) -> list:  # type: ignore[type-arg]
    if isinstance(value, CodeType):
        value = (
            value.co_name,
            value.co_consts,
            value.co_names,
            value.co_varnames,
            value.co_freevars,
            value.co_cellvars,
        )
    if isinstance(value, (tuple, frozenset)):
        return [parts_of(each) if isinstance(each, (tuple, frozenset, CodeType)) else each for each in value]
    return []


def dump(code: CodeType) -> bytes:
    ordered = with_ordered_sets(code) if sys.version_info < (3, 11) else code
    # marshal flags an object that something else refers to. Whether the interpreter's caches still refer to a name
    # depends on addresses, so every name and constant is held here.
    _held = parts_of(code)
    if ordered is code:
        return marshal.dumps(code)
    # Each marked tuple is turned back into a frozenset: the two differ only in the byte that gives the type.
    data = bytearray(marshal.dumps(ordered))  # type: ignore[arg-type]
    at = data.find(b"N" * MARK)
    while at > 0:
        size, after = int.from_bytes(data[at - 4 : at], "little"), at + MARK
        if data[at - 5] & 0x7F == ord("(") and MARK < size < 2**16:
            data[at - 5 : after] = bytes([data[at - 5] & 0x80 | ord(">")]) + (size - MARK).to_bytes(4, "little")
            after = at + size - MARK  # past its own Nones
        at = data.find(b"N" * MARK, after)
    return bytes(data)


def compile_folder(root: str, shown: str) -> None:
    """Compile a folder of the image that is laid out under `root`. No link is followed to the host's own files."""

    def stays_inside(path: str) -> bool:
        return os.path.realpath(path).startswith(os.path.realpath(root) + "/")

    folder = root + shown
    for name in sorted(os.listdir(folder)):
        path = f"{folder}/{name}"
        if os.path.isdir(path) and not os.path.islink(path):
            compile_folder(root, f"{shown}/{name}")
        elif name.endswith(".py") and os.path.isfile(path) and stays_inside(path):
            with open(path, "rb") as file:
                source = file.read()
            try:
                data = dump(compile(source, f"{shown}/{name}", "exec", dont_inherit=True))
            except Exception:  # many packages have files that are not meant for this Python
                continue
            cached = f"{folder}/__pycache__/{name[:-3]}.{sys.implementation.cache_tag}.pyc"
            if not stays_inside(os.path.dirname(cached)):
                continue
            os.makedirs(os.path.dirname(cached), exist_ok=True)
            if os.path.lexists(cached):  # it may be a hard link
                os.unlink(cached)
            with open(cached, "wb") as output:
                output.write(MAGIC + FLAGS_AND_TIME + len(source).to_bytes(4, "little") + data)


if __name__ == "__main__":
    gc.disable()  # compiling makes no cycles
    compile_folder(*sys.argv[1:])
