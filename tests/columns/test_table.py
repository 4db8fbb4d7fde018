"""The two tables that new features extend."""

import numpy as np
import pytest

from omni_batch.columns.arrays import result_columns
from omni_batch.columns.table import COLUMNS, Answer, Widths
from omni_batch.tasks import TASKS, Model
from tests.jobs import make_job

MODELS = {
    "embed": Model("any", False, None, 3),
    "classify": Model("any", False, {0: "a", 1: "b", 2: "c"}, 1),
    "score": Model("any", False, None, 3),
}


def test_a_value_with_no_column_is_refused():
    with pytest.raises(TypeError, match="generaton"):
        Answer(generaton="text")


def test_every_column_belongs_to_a_task_or_says_when_it_is_present():
    named = {name for task in TASKS.values() for name in task.columns}
    assert named == {name for name, column in COLUMNS.items() if column.when is None}


@pytest.mark.parametrize("name", [name for name, task in TASKS.items() if task.pools])
def test_a_pooling_task_fills_its_own_columns_and_no_others(tmp_path, name):
    task, model = TASKS[name], MODELS[name]
    job = make_job(tmp_path, task=name, prompt={"text": "a", "text_pair": "b" if task.takes_pair else None})
    values = task.read([np.array([0, 1, 0], np.float32)] * 2, model)

    found = result_columns(job, job.stages[0], Widths(pooled=task.width(model, {})), [Answer(**values)])

    assert task.objection(model) is None
    assert tuple(column for column, array in found.items() if not array.null_count) == task.columns
