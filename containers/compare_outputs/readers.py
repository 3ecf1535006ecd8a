"""Reading a checkpoint, a JSON file or a table as one flat dictionary of named tensors and values."""

import ast
import csv
import io
import json
import re
import zipfile
from functools import lru_cache, partial

from pickles import Inert, InertUnpickler, meaning
from tensors import dense, numpy_dtype

_SAFETENSORS = {"F": "float", "BF": "bfloat", "I": "int", "U": "uint", "C": "complex", "BOOL": "bool"}
_OLD_TORCH = 0x1950A86A20F9469CFC6C


class UnknownKind(Exception):
    """No reader knows this kind of file."""


def read_values(path):
    values = {}
    for name, value in _flattened(_read(path), "", ()):
        while name in values:  # a key with a dot in it may spell another's path
            name += "'"
        values[name] = value
    return values


def _read(path):
    suffix, start = path.lower().rpartition(".")[2], _read_part(path, 0, 9)
    if start.startswith(b"PK\x03\x04"):
        return _read_zip(zipfile.ZipFile(path))
    if start.startswith(b"\x93NUMPY"):
        return _read_npy(partial(open, path, "rb"))
    if suffix == "safetensors":
        return _read_safetensors(path, int.from_bytes(start[:8], "little"))
    if start.startswith(b"\x80"):
        return _read_pickle(path)
    if suffix not in ("json", "jsonl", "ndjson", "csv", "tsv"):
        raise UnknownKind("it is no checkpoint, JSON or CSV")
    with open(path, encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        if suffix.endswith("sv"):
            return _read_table(list(csv.reader(file, delimiter="," if suffix == "csv" else "\t")))
        return json.load(file) if suffix == "json" else {f"line {n}": json.loads(line) for n, line in _numbered(file)}


def _numbered(lines):
    return ((number, line) for number, line in enumerate(lines, 1) if line.strip())


def _read_part(path, start, size):
    with open(path, "rb") as file:
        file.seek(start)
        return file.read(size)


def _read_zip(archive):
    names = archive.namelist()
    top = next((name[: -len("data.pkl")] for name in names if re.fullmatch(r"[^/]*/data\.pkl", name)), None)
    if top is not None:
        # Many tensors may be views of one storage.
        read_storage = lru_cache(1)(lambda key: archive.read(f"{top}data/{key}"))
        saved = InertUnpickler(io.BytesIO(archive.read(f"{top}data.pkl")), read_storage).load()
        # TorchScript keeps its code and its constants beside the weights.
        script = {name[len(top) :]: archive.read(name) for name in names if re.search(r"\.py$|/constants/", name)}
        return {"": saved, **script}
    if not all(name.endswith(".npy") for name in names):
        raise UnknownKind("it is a zip of another kind than torch's or NumPy's")
    return {name[: -len(".npy")]: _read_npy(partial(archive.open, name)) for name in names}


def _read_npy(opened):
    with opened() as file:
        width = 2 if file.read(8)[6] == 1 else 4
        size = int.from_bytes(file.read(width), "little")
        header = ast.literal_eval(file.read(size).decode())
        if header["descr"] == "|O":
            return InertUnpickler(file).load()

    def read():
        with opened() as file:
            file.read(8 + width + size)
            return file.read()

    return dense(numpy_dtype(header["descr"]), header["shape"], read, header["fortran_order"])


def _read_safetensors(path, size):
    values = json.loads(_read_part(path, 8, size))
    for name in values.keys() - {"__metadata__"}:
        entry = values[name]
        (start, end), (letters, bits) = entry["data_offsets"], re.match(r"([A-Z]+)(.*)", entry["dtype"]).groups()
        dtype = _SAFETENSORS.get(letters, letters) + bits.lower().replace("e4m3", "e4m3fn")
        values[name] = dense(dtype, entry["shape"], partial(_read_part, path, 8 + size + start, end - start))
    return values


def _read_pickle(path):
    """Read the pickles in a file. In torch's older format five of them come before the storages."""
    with open(path, "rb") as file:
        parts, sizes, storages = [], {}, {}
        while file.peek(1) and not (len(parts) == 5 and parts[0] == _OLD_TORCH):
            unpickler = InertUnpickler(file, lambda key: storages[key]())
            parts.append(unpickler.load())
            sizes.update(unpickler.storage_sizes)
        if parts[0] != _OLD_TORCH:
            return parts[0] if len(parts) == 1 else parts
        position = file.tell()
    for key in parts[4]:  # each has the count of its elements before it
        storages[key] = partial(_read_part, path, position + 8, sizes[key])
        position += 8 + sizes[key]
    return parts[3]


def _read_table(rows):
    """Name each cell by its row, and by its column's heading where the headings tell the columns apart."""
    headings = rows[0] if rows and len(set(rows[0])) == len(rows[0]) else []
    headings = headings if all(isinstance(_cell(each), str) for each in headings) else []
    return {
        f"row {number}, {headings[column] if column < len(headings) else f'column {column + 1}'}": _cell(text)
        for number, row in enumerate(rows, 1)
        for column, text in enumerate(row)
    }


def _cell(text):
    if re.fullmatch(r"\s*[-+]?(0|[1-9]\d{0,99})\s*", text):
        return int(text)
    is_decimal = re.fullmatch(r"(?i)\s*[-+]?((\d+\.\d*|\.\d+)(e[-+]?\d+)?|\d+e[-+]\d+|nan|inf)\s*", text)
    return float(text) if is_decimal else text


def _flattened(value, name, above):
    """Yield each leaf with its path. An object that holds itself is followed only once."""
    if id(value) in above:
        yield name, "(a cycle)"
    elif isinstance(value, Inert):
        yield from _flattened(meaning(value), name, (*above, id(value)))
    elif isinstance(value, type):
        yield name, value.name
    elif type(value) in (dict, list, tuple) and value:
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            label = dict(_flattened(key, "", ())) if isinstance(key, (Inert, type)) else key
            yield from _flattened(inner, f"{name}.{label}" if name else str(label), (*above, id(value)))
    else:
        yield name, value
