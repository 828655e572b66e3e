"""What all events have."""

from typing import ClassVar

from msgspec import Struct


class BaseEvent(Struct, frozen=True, kw_only=True, tag_field="type"):
    schema_version: ClassVar[int] = 1
    """Raise it when a type loses or changes a field. Adding one with a default needs no more."""

    operation_id: str | None = None

    @property
    def type(self) -> str:
        return str(self.__struct_config__.tag)
