"""A tensor in a file. Its bytes are read only when they are compared."""

from typing import Callable, NamedTuple, Tuple

_NUMPY_KINDS = {"b": "bool", "i": "int", "u": "uint", "f": "float", "c": "complex"}


class Tensor(NamedTuple):
    dtype: str
    """This is torch's name for the type, such as float32. A type that torch lacks has its file's own name."""
    shape: Tuple[int, ...]
    read: Callable[[], bytes]
    strides: Tuple[int, ...]
    offset: int = 0

    def has_the_bytes_of(self, other):
        return (self.strides, self.offset) == (other.strides, other.offset) and self.read() == other.read()

    def as_torch(self):
        """Return the elements in one row, in the order of their indices."""
        import torch

        storage = torch.frombuffer(bytearray(self.read()), dtype=getattr(torch, self.dtype))
        return storage.as_strided(self.shape, self.strides, self.offset).reshape(-1)

    def __str__(self):
        return f"{self.dtype}{list(self.shape)}"


def dense(dtype, shape, read, fortran_order=False):
    """Return a tensor whose elements follow each other with no gap."""
    strides, step = [], 1
    for size in shape if fortran_order else reversed(shape):
        strides.append(step)
        step *= size
    return Tensor(dtype, tuple(shape), read, tuple(strides if fortran_order else reversed(strides)))


def numpy_dtype(description):
    """Return torch's name for a type that NumPy writes as <f4."""
    if not isinstance(description, str) or description[0] == ">" or description[1] not in _NUMPY_KINDS:
        return str(description)
    kind = _NUMPY_KINDS[description[1]]
    return kind if kind == "bool" else f"{kind}{8 * int(description[2:])}"
