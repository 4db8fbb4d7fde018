import re
import shlex
from functools import partial
from pathlib import Path

import pytest

from omni_batch import cli
from omni_batch.config.load import ROOT, load_job
from omni_batch.config.reference import reference
from omni_batch.export.files import check_job
from omni_batch.plan import make_plan
from tests.stand_in import Backend

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BUNDLED = sorted(ROOT.glob("jobs/*.yaml"))


def test_the_reference_is_the_schemas():
    assert (ROOT / "docs/reference.md").read_text() == reference()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        text = target.read_text(errors="replace") if target.exists() else ""
        titles = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        anchors = {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}
        if not text or (anchor and anchor not in anchors):
            broken.append(f"{name}#{anchor}")
    assert not broken


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_the_keys_that_a_page_names_exist(page):
    known = (ROOT / "docs/reference.md").read_text()
    sections = "model|prompt|split|retry|source|output|run|limits|cluster"
    named = set(re.findall(rf"`((?:{sections})\.[\w.]+)", page.read_text()))
    # `source.skipped` is the summary's.
    assert not {key for key in named - {"source.skipped"} if f"| `{key}" not in known}


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(text):
    lines = text.replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("omni-batch ")]


def check(job):
    """All that a dry run does before it loads the model's processor, which takes seconds."""
    job = job.model_copy(update={"run": job.run.model_copy(update={"dry_run": True})})
    assert make_plan(job, partial(check_job, job)).source.num_rows


def suits_the_stand_in(job):
    return not (job.run.dry_run or job.cluster.kind != "local") and all(
        stage.task == "generate"
        and not (stage.embeddings or stage.model.endpoint)
        and not (stage.prompt.images or stage.prompt.audio or stage.prompt.video)
        for stage in job.stages
    )


def follow(arguments):
    if arguments[0] in ("show", "status", "export"):
        cli._dispatch(arguments)
    elif all(map(suits_the_stand_in, jobs := cli._jobs(arguments))):
        cli._dispatch(arguments)
        for job in jobs:
            assert job.run.estimate or list(Path(job.output.path, "data").iterdir())
    else:
        for job in jobs:
            check(job)


@pytest.fixture
def clone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("jobs").symlink_to(ROOT / "jobs")
    Backend().install(monkeypatch)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_a_reader_can_follow_the_page(page, clone):
    """A block that opens with a file's name is saved, and a job that no command names is run as it is."""
    named = {word for _, text in blocks(page) for command in commands(text) for word in command}
    for language, text in blocks(page):
        if file := re.match(r"# (\w+\.(yaml|py))\n", text):
            Path(file[1]).write_text(text)
            if language == "yaml" and file[1] not in named:
                follow([file[1]])
        elif language == "python":
            exec(text, {})
        else:
            assert language != "yaml" or "output:" not in text, "open a whole job with `# NAME.yaml`"
            for command in commands(text):
                follow(command)


@pytest.mark.parametrize("file", BUNDLED, ids=lambda file: file.stem)
def test_each_bundled_job_is_a_recipe(file, clone):
    assert f"(../jobs/{file.name})" in (ROOT / "docs/recipes.md").read_text()
    check(load_job(file))
