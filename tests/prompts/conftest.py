import pyarrow as pa
import pytest

from omni_batch.config.schema import Limits, PromptConfig
from omni_batch.errors import RowError
from omni_batch.prompts import PromptBuilder


@pytest.fixture(scope="session")
def build():
    """The prompts or errors for a dict of columns."""

    def build(columns, limits=None, **prompt):
        table = pa.table(columns)
        builder = PromptBuilder(PromptConfig(**prompt), table.schema, limits or Limits())
        return builder.build(table.select(builder.columns))

    return build


@pytest.fixture(scope="session")
def shown():
    """A chat prompt as (role, text) pairs with each media item in brackets, or the error's message."""

    def shown(prompt):
        if isinstance(prompt, RowError):
            return prompt.message
        media, turns = list(prompt.media), []
        for message in prompt.messages:
            content = message["content"]
            if not isinstance(content, str):
                pieces = []
                for part in content:
                    if part["type"] == "text":
                        pieces.append(part["text"])
                    else:
                        item = media.pop(0)
                        assert part == {"type": item.modality}
                        pieces.append(f"[{item.location or item.content.decode()}]")
                content = "".join(pieces)
            turns.append((message["role"], content))
        assert not media
        return turns

    return shown
