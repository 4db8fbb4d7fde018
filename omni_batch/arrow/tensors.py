"""`Tensor` to and from NumPy, Arrow and JSON, with no Python object for each number."""

import base64
import math
from typing import Any

import numpy as np
import pyarrow as pa

from omni_batch.errors import RowError
from omni_batch.records import Tensor

FLOATS = ("float16", "bfloat16", "float32", "float64")
DTYPES = (*FLOATS, "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)


def from_bytes(data: bytes, shape: Any, dtype: Any) -> Tensor:
    """Checked, since all three come from a dataset."""
    if dtype not in DTYPES:
        raise RowError("read", f"a tensor has dtype {dtype!r}; expected one of {', '.join(DTYPES)}.")
    if not isinstance(shape, list | tuple) or not all(isinstance(n, int) and n >= 0 for n in shape):
        raise RowError("read", f"a tensor has shape {shape!r}; expected a list of sizes.")
    size = math.prod(shape) * (2 if dtype == "bfloat16" else np.dtype(dtype).itemsize)
    if len(data) != size:
        raise RowError("read", f"a {dtype} tensor of shape {list(shape)} has {len(data)} bytes, not {size}.")
    return Tensor(data, tuple(shape), dtype)


def from_numpy(array: np.ndarray) -> Tensor:
    return from_bytes(array.tobytes(), array.shape, array.dtype.name)


def to_numpy(tensor: Tensor) -> np.ndarray:
    """A read-only view. NumPy has no bfloat16, so that is widened to float32, which is exact."""
    if tensor.dtype == "bfloat16":
        widened = np.frombuffer(tensor.data, np.uint16).astype(np.uint32) << 16
        return widened.view(np.float32).reshape(tensor.shape)
    return np.frombuffer(tensor.data, tensor.dtype).reshape(tensor.shape)


def from_json(fields: dict[str, Any]) -> Any:
    """The `object_hook` that makes a Tensor of `{"__tensor__": base64, "shape": ..., "dtype": ...}`."""
    if "__tensor__" not in fields:
        return fields
    return from_bytes(base64.b64decode(fields["__tensor__"]), fields.get("shape"), fields.get("dtype"))


def pack(value: Any) -> Any:
    """Lists of numbers from JSON, or of like tensors, as one Tensor. Anything else comes back as it is."""
    if not isinstance(value, list) or not value:
        return value
    if set(map(type, value)) <= {int, float}:
        return from_numpy(np.array(value))
    parts = [pack(part) for part in value]
    if all(isinstance(part, Tensor) and part.shape == parts[0].shape for part in parts):
        return from_numpy(np.stack([to_numpy(part) for part in parts]))
    return value


def unbind(tensor: Tensor) -> list[Tensor]:
    """The slices along the first axis."""
    count, *shape = tensor.shape
    size = len(tensor.data) // max(count, 1)
    return [Tensor(tensor.data[i * size : (i + 1) * size], tuple(shape), tensor.dtype) for i in range(count)]


def as_embedding(value: Any) -> Tensor:
    """`[tokens, hidden]` floats that are safe to give to a model."""
    tensor = pack(value)
    if not isinstance(tensor, Tensor):
        raise RowError("read", "expected embeddings: [tokens, hidden] numbers, every row of one length.")
    shape = tensor.shape[1:] if len(tensor.shape) == 3 and tensor.shape[0] == 1 else tensor.shape
    if len(shape) != 2 or 0 in shape:
        raise RowError("read", f"expected embeddings of shape [tokens, hidden], found {list(tensor.shape)}.")
    if tensor.dtype == "uint16":  # how an embedding column holds bfloat16
        tensor = Tensor(tensor.data, tensor.shape, "bfloat16")
    if tensor.dtype not in ("float16", "bfloat16", "float32"):
        tensor = from_numpy(to_numpy(tensor).astype(np.float32))
    if not np.isfinite(to_numpy(tensor)).all():
        raise RowError("read", "the embeddings hold NaN or infinity.")
    return Tensor(tensor.data, shape, tensor.dtype)


def is_number_list(kind: pa.DataType) -> bool:
    """Whether this is a list, of any depth, of numbers."""
    if not isinstance(kind, LISTS):
        return False
    inner = kind.value_type
    return pa.types.is_integer(inner) or pa.types.is_floating(inner) or is_number_list(inner)


def is_tensor_type(kind: pa.DataType) -> bool:
    """Whether the type itself says that it holds tensors, which a list of numbers does not."""
    if isinstance(kind, pa.BaseExtensionType):
        return is_number_list(kind.storage_type) or is_tensor_type(kind.storage_type)
    if not isinstance(kind, pa.StructType):
        return False
    names = {field.name for field in kind}
    if names == {"data", "shape", "dtype"}:
        return kind["data"].type in (pa.binary(), pa.large_binary(), pa.binary_view())
    return names == {"data", "shape"} and all(is_number_list(field.type) for field in kind)


def from_arrow(cell: pa.Scalar) -> Tensor | list[Any] | None:
    """A cell of a tensor type or a list of numbers. A ragged one gives the list of its parts."""
    if not cell.is_valid:
        return None
    if isinstance(cell.type, pa.FixedShapeTensorType):
        # The scalar's own to_numpy fails where the type has a permutation.
        stored = _numbers(cell.value.values).reshape(cell.type.shape)
        return from_numpy(stored.transpose(cell.type.permutation) if cell.type.permutation else stored)
    if isinstance(cell, pa.ExtensionScalar):
        return from_arrow(cell.value)
    if not isinstance(cell, pa.StructScalar):
        return _from_list(cell.values)
    shape = cell["shape"].as_py()
    if "dtype" in cell:
        return from_bytes(cell["data"].as_py() or b"", shape, cell["dtype"].as_py())
    numbers = _numbers(cell["data"].values)
    return from_bytes(numbers.tobytes(), shape, numbers.dtype.name)


def _from_list(items: pa.Array) -> Tensor | list[Any]:
    shape, values = [len(items)], items
    while isinstance(values.type, LISTS):
        if isinstance(values.type, pa.FixedSizeListType):
            lengths = {values.type.list_size}
        else:
            lengths = set(values.value_lengths().unique().to_pylist())
        if values.null_count or len(lengths) > 1:
            return [from_arrow(item) for item in items]
        shape.append(max(lengths, default=0))
        values = values.flatten()
    return from_numpy(_numbers(values).reshape(shape))


def _numbers(values: pa.Array) -> np.ndarray:
    if values.null_count:
        raise RowError("read", "an array of numbers holds a null.")
    return values.to_numpy()
