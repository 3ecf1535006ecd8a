"""Reading a pickle without running it. Nothing that it names is imported or called."""

import pickle
import re

from tensors import Tensor, dense, numpy_dtype

_STORAGES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Bool": "bool",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "QInt8": "int8",
    "QInt32": "int32",
}


class Inert:
    """Stands in for any class or function, and only keeps what the pickle hands it."""

    name = ""

    def __new__(cls, *arguments, **keywords):
        made = super().__new__(cls)
        made.arguments, made.entries, made.state = arguments, keywords, None
        return made

    def __setstate__(self, state):
        self.state = state

    def __setitem__(self, key, value):
        self.entries[key] = value

    def append(self, value):
        self.entries[len(self.entries)] = value


class InertUnpickler(pickle.Unpickler):
    def __init__(self, file, read_storage=None):
        super().__init__(file, encoding="latin-1")
        self._read_storage, self.storage_sizes = read_storage, {}

    def find_class(self, module, name):
        return type("Inert", (Inert,), {"name": f"{module}.{name}"})

    def persistent_load(self, key):
        """Return one of torch's storages, as a tensor of one row."""
        kind, name, _, count = key[1:5]
        dtype = _STORAGES.get(kind.name.rpartition(".")[2].replace("Storage", ""), "uint8")
        self.storage_sizes[name] = count * int(re.sub(r"\D", "", dtype) or 8) // 8
        return dense(dtype, [count], lambda: self._read_storage(name))


def meaning(found):
    """Return a stand-in as the tensor, the bytes or the plain container that it would have become."""
    arguments, state, function = found.arguments, found.state, found.name.rpartition(".")[2]
    if found.name.startswith("torch._utils._rebuild_tensor"):
        storage, offset, shape, strides = arguments[:4]
        dtype = arguments[6].name.rpartition(".")[2] if function.endswith("v3") else storage.dtype
        return Tensor(dtype, tuple(shape), storage.read, tuple(strides), offset)
    if found.name == "torch._utils._rebuild_parameter":
        return arguments[0]
    if found.name == "_codecs.encode":
        return arguments[0].encode("latin-1")
    if found.name.startswith("numpy") and function == "_reconstruct":
        return _numpy_array(*state[1:])
    if found.name.startswith("numpy") and function == "scalar":
        return _numpy_array((), arguments[0], False, arguments[1])
    if found.name.startswith("numpy") and function == "_frombuffer" and len(arguments) == 4:
        return _numpy_array(arguments[2], arguments[1], arguments[3] == "F", bytes(arguments[0]))
    if function in ("set", "frozenset") and arguments and all(isinstance(each, str) for each in arguments[0]):
        return sorted(arguments[0])
    if found.name == "collections.OrderedDict" and not arguments:  # its state has only versions of layers
        return found.entries
    attributes = state if isinstance(state, dict) else {} if state is None else {"(state)": state}
    return {"(class)": found.name, **({"(arguments)": arguments} if arguments else {}), **attributes, **found.entries}


def _numpy_array(shape, dtype, fortran_order, data):
    data = meaning(data) if isinstance(data, Inert) else data
    if not isinstance(data, bytes):  # an array of objects
        return data
    return dense(numpy_dtype(dtype.state[1] + dtype.arguments[0]), shape, lambda: data, fortran_order)
