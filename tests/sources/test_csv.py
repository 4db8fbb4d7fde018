import pytest

from omni_batch.errors import JobError
from tests.sources.reading import errors_of, opened, rows_of, write

ROWS = [{"id": "007", "text": 'a, "b"; c\nd'}, {"id": "1.10", "text": "NA"}, {"id": "3", "text": None}]
CLEAN = 'id,text\n007,"a, ""b""; c\nd"\n1.10,NA\n3,\n'


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        '\ufeffid;text\r\n007;"a, ""b""; c\nd"\r\n\r\n;\r\n1.10;NA\r\n3;\r\n',
        'id\ttext\n007\t"a, ""b""; c\nd"\n1.10\tNA\n3\t',
        "sep=,\n" + CLEAN,
        'id, text\n007, "a, ""b""; c\nd"\n1.10, NA\n3, \n',
        '\n id , text,\n007,"a, ""b""; c\nd",\n1.10,NA,\n3,,\n',
    ],
)
def test_spellings_of_one_table(tmp_path, content):
    assert rows_of(opened(write(tmp_path / "a.csv", content))) == ROWS


def test_a_ragged_row_alone_is_a_bad_row(tmp_path):
    source = opened(write(tmp_path / "a.csv", "a,b\n1,2\n3,4,5\n6,7\n"))
    assert [row["a"] for row in rows_of(source)] == ["1", None, "6"]
    assert errors_of(source) == {1: "the row has 3 cells, and the header 2"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Report\n" + CLEAN, "Start with the header"),
        ("Report,\n" + CLEAN, "must name every column"),
        ("id,id\n1,2\n", "two columns named 'id'"),
        ('id,text\n1,"open\n2,b\n', "never closed"),
        ("id,text\n1,café\n".encode("cp1252"), "not UTF-8"),
    ],
)
def test_an_unclear_file_is_refused_with_the_cause(tmp_path, content, message):
    with pytest.raises(JobError, match=message):
        opened(write(tmp_path / "a.csv", content))


def test_quotes_can_be_plain_text_in_a_tsv(tmp_path):
    path = write(tmp_path / "a.tsv", 'path\tsentence\na.mp3\t"No," she said.\n')
    with pytest.raises(JobError, match="unquoted_tsv"):
        opened(path)
    assert rows_of(opened(path, format="unquoted_tsv")) == [{"path": "a.mp3", "sentence": '"No," she said.'}]


def test_a_long_cell_is_read(tmp_path):
    assert rows_of(opened(write(tmp_path / "a.csv", "text\n" + "x" * 10**6))) == [{"text": "x" * 10**6}]
