"""`prompt.answer` and `prompt.choices`, and the jobs that `task: likelihood` refuses."""

import pytest

from omni_batch.config.load import load_job
from omni_batch.errors import JobError


def test_choices_come_from_a_column_or_from_templates(build):
    columns = {"q": ["?"] * 4, "all": [["a", "b"], [], ["a", None], None], "one": ["x", "y", "z", None]}
    good, *bad = build(columns, text="{{ q }}", choices="all")
    assert good.continuations == ("a", "b") and all("choices" in error.message for error in bad)
    *good, bad = build(columns, text="{{ q }}", choices=[" {{ one }}", " no"])
    assert good[1].continuations == (" y", " no") and "prompt.choices.0" in bad.message


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"task": "generate", "prompt.answer": "a"}, "scored by `task: likelihood`"),
        ({"prompt.answer": "a", "prompt.choices": "b"}, "not both"),
        ({"prompt.text": None, "prompt.user": "?"}, "nothing to score"),
        ({"sampling.n": 2}, "samples nothing"),
        ({"sampling.logprobs": -1}, "how many top tokens"),
        ({"output.include": ["top_logprobs"]}, "needs `task: likelihood` and sampling.logprobs"),
        ({"embeddings.v.span": "output"}, "Use span=prompt"),
        ({"embeddings.v.layer": []}, "empty list"),
    ],
)
def test_a_job_that_makes_no_sense_is_refused(changes, message):
    with pytest.raises(JobError, match=message):
        load_job("perplexity", overrides={"prompt.truncate": None, **changes})
