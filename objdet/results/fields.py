"""Results as pydantic fields. pydantic is imported only once it asks for a schema."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from objdet.errors import ObjdetError

if TYPE_CHECKING:
    from pydantic_core import CoreSchema

T = TypeVar("T")


def field_schema(
    kind: type[T], plain: "CoreSchema", read: Callable[[Any], T], write: Callable[[T], object]
) -> "CoreSchema":
    """A field that takes a `kind`, or the `plain` data that `write` makes and `read` takes."""
    from pydantic_core import core_schema

    def validate(value: object, check_plain: Callable[[object], object]) -> T:
        if isinstance(value, kind):
            return value
        try:
            return read(check_plain(value))
        except ObjdetError as error:
            # To pydantic, any other type is a crash, and a web service would answer 500.
            raise ValueError(str(error)) from error

    serialization = core_schema.plain_serializer_function_ser_schema(write, return_schema=plain)
    return core_schema.no_info_wrap_validator_function(validate, plain, serialization=serialization)
