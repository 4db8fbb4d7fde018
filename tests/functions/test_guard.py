"""No row's function or template stops the job, or holds it for ever."""

import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pyarrow as pa
import pytest

from omni_batch.config.schema import Limits, PromptConfig
from omni_batch.prompts import PromptBuilder

TIMEOUT_S = 0.3


def texts(columns, on_main_thread=True, limits=None, **prompt):
    """Each row's text, or its error."""
    table = pa.table(columns)
    builder = PromptBuilder(PromptConfig(**prompt), table.schema, limits or Limits(), TIMEOUT_S)
    with ThreadPoolExecutor(1) as pool:
        prompts = builder.build(table) if on_main_thread else pool.submit(builder.build, table).result()
    return [getattr(prompt, "text", None) or str(prompt) for prompt in prompts]


def sleep():
    time.sleep(1000)


def spin():
    while True:
        with suppress(Exception):
            sum(range(100))


def backtrack():
    re.fullmatch("(a+)+", "a" * 100 + "b")


@pytest.mark.parametrize(
    ("hang", "on_main_thread"),
    [(sleep, True), (spin, True), (backtrack, True), (sleep, False), (spin, False)],
)
def test_a_function_that_never_returns_fails_its_own_row(hang, on_main_thread):
    calls, threads = [], set()

    def function(row):
        calls.append(row["n"])
        threads.add(threading.current_thread())
        return hang() if row["n"] in (1, 3) else True

    handler = signal.getsignal(signal.SIGALRM)
    stalled = "prompt.function: not done within run.stall_timeout_s (0.3)."
    assert texts({"n": range(4)}, on_main_thread, text="{{ n }}", function=function) == [
        "0",
        stalled,
        "2",
        stalled,
    ]
    assert calls == [0, 1, 2, 3]
    assert (threads == {threading.main_thread()}) == on_main_thread
    assert (signal.getsignal(signal.SIGALRM), signal.getitimer(signal.ITIMER_REAL)) == (handler, (0, 0))
    for thread in threads if hang is spin and not on_main_thread else ():
        thread.join(10)
        assert not thread.is_alive()


@pytest.mark.parametrize("on_main_thread", [True, False])
def test_the_timeout_is_for_a_row_and_not_for_its_batch(on_main_thread):
    found = texts({"n": range(40)}, on_main_thread, text="{{ n }}", function=lambda row: not time.sleep(0.01))
    assert found == list(map(str, range(40)))


@pytest.mark.parametrize("on_main_thread", [True, False])
@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% for a in range(n) %}{% for b in range(n) %}{% endfor %}{% endfor %}x", "stall_timeout_s"),
        ("{% for a in range(n) %}{% for b in range(n) %}x{% endfor %}{% endfor %}", "max_row_bytes"),
        ("{{ 'x' if n ** n ** n }}", "too large"),
    ],
)
def test_a_template_that_never_ends_fails_its_own_row(template, message, on_main_thread):
    first, endless, last = texts(
        {"n": [1, 99_999, 1]}, on_main_thread, Limits(max_row_bytes=1000), text=template
    )
    assert first == last == "x" and message in endless


def test_a_cell_that_python_cannot_hold_fails_only_a_row_that_needs_it():
    columns = {"q": ["a", "b"], "at": pa.array([0, 2**62], pa.timestamp("us"))}
    good, bad = texts(columns, text="{{ q }}", function=lambda row: True)
    assert good == "a" and "column 'at'" in bad
    assert texts(columns, text="{{ q }}", function={"call": lambda row: True, "reads": "q"}) == ["a", "b"]
    assert "column 'at'" in texts(columns, text="{{ at }}")[1]


@pytest.mark.parametrize(
    ("kind", "fits", "misfit"),
    [("int64", 2.0, 1.5), (["string"], ["ab"], "ab"), ({"a": "int64"}, {"a": 1}, {"a": 1, "b": 2})],
)
def test_a_value_is_never_cut_to_fit_its_column(kind, fits, misfit):
    function = {"call": lambda row: {"x": (fits, misfit)[row["n"]]}, "columns": {"x": kind}}
    good, bad = texts({"n": [0, 1]}, text="{{ x | tojson }}", function=function)
    assert "not of type" in bad and good == str(2 if kind == "int64" else fits).replace("'", '"')
