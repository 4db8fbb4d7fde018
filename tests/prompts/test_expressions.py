import pyarrow as pa
import pytest

from omni_batch.errors import RowError
from omni_batch.prompts.templates import Expression

TABLE = pa.table(
    {
        "x": pa.array([None], pa.int64()),
        "text": pa.array([None], pa.string()),
        "q": ["a"],
        "scores": [[1, None]],
        "absent": pa.array([None], pa.struct({"score": pa.int64()})),
        "padded": pa.array([{"other": 1}], pa.struct({"score": pa.int64(), "other": pa.int64()})),
        "blob": pa.array(["{}"], pa.json_()),
    }
)


def value(source):
    return Expression(source, "where", TABLE.schema)(({name: TABLE[name] for name in TABLE.column_names}, 0))


@pytest.mark.parametrize(
    "source",
    [
        *("x", "x > 3", "3 >= x", "1 < x < 3", "x + 1", "2 ** x", "-x", "x * 2 > 3", "scores | max"),
        *("text | length > 3", "'a' in text", "text.lower()", "text[:2]", "text ~ 'a'"),
        *("absent.score > 3", "padded.score > 3", "blob.score > 3"),
    ],
)
def test_an_operation_on_a_null_gives_a_null_and_the_rest_still_counts(source):
    assert value(source) is None
    assert value(f"{source} or q == 'a'") is True
    assert value(f"({source}) | default(7)") == 7
    assert not value(f"{source} and q == 'a'")


@pytest.mark.parametrize("source", ["padded.scor", "padded.scor > 3 or q == 'a'", "q > 3 or true"])
def test_a_mistake_is_not_a_null(source):
    with pytest.raises(RowError):
        value(source)
