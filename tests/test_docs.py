import re

import pytest

from omni_batch.config.load import ROOT
from omni_batch.config.reference import reference

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_reference_is_the_schemas():
    assert (ROOT / "docs/reference.md").read_text() == reference()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if target.exists() else []
        anchors = {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}
        if not target.exists() or (anchor and anchor not in anchors):
            broken.append(f"{name}#{anchor}")
    assert not broken
