"""For a dry run: a request as it would be sent. Only the server has the tokenizer, so lengths are guessed."""

import json
import re

from omni_batch.backend.measures import Measure
from omni_batch.backend.messages import StageSettings, Work
from omni_batch.columns.table import TOKEN_BYTES
from omni_batch.config.engine import whole_number
from omni_batch.errors import RowError
from omni_batch.remote.bodies import http_request, samples_of

_BASE64 = re.compile(r"[A-Za-z0-9+/]{200,}=*")


def measure(settings: StageSettings, work: Work, context: int) -> Measure | RowError:
    try:
        samples = samples_of(settings.stage, work)
        path, body, _ = http_request(settings, samples[0])
    except RowError as error:
        return error
    prompt = work.prompt
    parts = filter(None, (prompt.messages, prompt.tools, prompt.text, prompt.text_pair))
    tokens = len(prompt.token_ids or ()) + sum(len(str(part).encode()) for part in parts) // TOKEN_BYTES
    most = whole_number(body.get("max_tokens"), max(context - tokens, 0)) * settings.stage.kind.generates
    text = _BASE64.sub("...", json.dumps(body, ensure_ascii=False, indent=2, default=repr))
    return Measure(tokens, 0, most, len(samples), len(prompt.media), 0, False, f"POST {path}\n{text}")
