"""JSON files that users keep: each carries a format number and is validated when read."""

import json
from datetime import datetime
from pathlib import Path
from typing import ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from torchkiln.system.errors import InputError, NewerFormat

_MOST_BYTES = 8 << 20


class Model(BaseModel):
    model_config = ConfigDict(frozen=True, extra="allow", defer_build=True)


class Record(Model):
    """The top of a stored file. The default of `format` is the newest one that can be read."""

    format: int = 1
    added_later: ClassVar[set[str]] = set()
    """These fields came after a release. A file that lacks them is written back without them."""

    @property
    def absent_fields(self) -> set[str]:
        return self.added_later - self.model_fields_set

    def to_json(self) -> str:
        return self.model_dump_json(indent=2, exclude=self.absent_fields) + "\n"


class VerbatimRecord(Record):
    """A record that holds paths or arguments. Those may have any bytes, which pydantic's own writer refuses."""

    def to_json(self) -> str:
        return json.dumps(self.model_dump(exclude=self.absent_fields), indent=2, default=datetime.isoformat) + "\n"


R = TypeVar("R", bound=Record)


def parse_record(kind: type[R], text: str | bytes, label: str, remedy: str) -> R:
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{label} is not valid JSON: {error}", remedy) from error
    found = data.get("format") if isinstance(data, dict) else None
    if not isinstance(found, int):
        raise InputError(f"{label} has no format number, so torchkiln did not write it", remedy)
    known = kind.model_fields["format"].default
    if found > known:
        message = f"{label} has format {found}; this torchkiln reads formats up to {known}"
        raise NewerFormat(message, "upgrade torchkiln")
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        raise InputError(f"{label} is damaged: {field}: {first['msg']}", remedy) from error


def read_record(kind: type[R], path: Path, label: str, remedy: str) -> R:
    """Read a file that lies among the user's own. One that cannot be ours is refused before it is parsed."""
    if not path.is_file() or path.stat().st_size > _MOST_BYTES:
        raise InputError(
            f"{label} is not a file of up to {_MOST_BYTES >> 20} MiB, so torchkiln did not write it", remedy
        )
    return parse_record(kind, path.read_bytes(), label, remedy)
