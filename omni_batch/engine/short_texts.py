"""Tokenizing a batch's short raw texts in one call. One by one, the calls cost more than the tokenizing."""

from contextlib import suppress
from typing import Any

from omni_batch.backend.messages import Work

SHORT_CHARS = 2048


def tokenized_together(renderer: Any, works: list[Work], max_tokens: int) -> dict[str, dict[str, Any]]:
    """vLLM prompts with token ids, by text. Any text that is left out is tokenized by the renderer."""
    tokenizer, params = renderer.tokenizer, renderer.default_cmpl_tok_params
    texts = [
        prompt.text
        for prompt in (work.prompt for work in works)
        if prompt.text and len(prompt.text) <= SHORT_CHARS and not prompt.media
    ]
    if (
        len(texts) > 1
        and getattr(tokenizer, "is_fast", False)
        and not renderer.model_config.is_encoder_decoder
    ):
        with suppress(Exception):  # one bad text, which the renderer will report for its own row
            prepared = [
                params.apply_pre_tokenization(tokenizer, {"prompt": text})["prompt"] for text in texts
            ]
            encoded = tokenizer(
                prepared,
                add_special_tokens=params.add_special_tokens,
                return_attention_mask=False,
                return_token_type_ids=False,
                verbose=False,
            )
            return {
                text: {"prompt": shown, "prompt_token_ids": tokens}
                for text, shown, tokens in zip(texts, prepared, encoded["input_ids"], strict=True)
                if len(tokens) <= max_tokens
            }
    return {}
