"""A function of the user's, and the columns that it adds."""

import io
from collections.abc import Callable
from typing import Annotated, Any

import cloudpickle
import pyarrow as pa
from pydantic import BeforeValidator, field_serializer, field_validator

from omni_batch.config.section import Names, Section


class FunctionConfig(Section):
    call: str | Callable[..., Any]
    """`module:function`, importable from the working folder; from Python, also the function itself."""
    columns: dict[str, Any] = {}
    """Name and type of each new column: `string`, `int64`, `json`, `[float32]`, `{x: bool}`, ..."""
    reads: Names | None = None
    """The columns that the function needs; by default all."""

    @property
    def name(self) -> str:
        if isinstance(self.call, str):
            return self.call
        named = self.call if hasattr(self.call, "__qualname__") else type(self.call)
        return f"{named.__module__}:{named.__qualname__}"

    @property
    def fields(self) -> list[pa.Field]:
        return [pa.field(name, _arrow_type(kind)) for name, kind in self.columns.items()]

    @field_validator("call")
    @classmethod
    def _names_a_function(cls, call: Any) -> Any:
        if isinstance(call, str) and not all(call.partition(":")):
            raise ValueError(f"expected module:function, found {call!r}.")
        return call

    @field_validator("columns")
    @classmethod
    def _types_are_known(cls, columns: dict[str, Any]) -> dict[str, Any]:
        _arrow_type(columns or "null")
        return columns

    @field_serializer("call")
    def _by_name(self, call: Any) -> str:
        return self.name

    def __getstate__(self) -> dict[Any, Any]:
        """Only the name travels: a worker never calls the function, and may be unable to import it."""
        state = super().__getstate__()
        return {**state, "__dict__": {**state["__dict__"], "call": self.name}}


Function = Annotated[
    FunctionConfig,
    BeforeValidator(lambda value: {"call": value} if isinstance(value, str) or callable(value) else value),
]


def pickled_with_functions(
    value: Any, prepare: Callable[[FunctionConfig], FunctionConfig] | None = None
) -> bytes:
    """For a replica, which does call them. Lambdas and a script's own functions travel by value."""

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, each: Any) -> Any:
            if isinstance(each, FunctionConfig):
                return FunctionConfig.model_validate, (dict(prepare(each) if prepare else each),)
            return super().reducer_override(each)

    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def _arrow_type(kind: Any) -> pa.DataType:
    match kind:
        case pa.DataType():
            return kind
        case "json":
            return pa.json_()
        case str():
            try:
                return pa.type_for_alias(kind)
            except ValueError:
                pass
        case [item]:
            return pa.list_(_arrow_type(item))
        case dict() if kind:
            return pa.struct({name: _arrow_type(inner) for name, inner in kind.items()})
    raise ValueError(f"{kind!r} is not a type such as string, int64, bool, json, [float32] or {{x: bool}}.")
