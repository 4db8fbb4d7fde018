"""The grading function of jobs/rejection.yaml."""

import re
from typing import Any


def ends_with_answer(row: dict[str, Any]) -> dict[str, bool]:
    """Whether the last number in the solution is the expected one."""
    return {"correct": re.findall(r"\d+", row["solve_generation"])[-1:] == [str(row["answer"])]}
