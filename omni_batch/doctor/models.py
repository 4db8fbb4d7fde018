"""Tiny models with random weights, built on the spot."""

from pathlib import Path
from typing import Any

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [12, 10, 10], "mrope_interleaved": True}
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if tools %}tools: {{ tools | tojson }}\n{% endif %}{{ opening | default('') }}assistant:"
)


def byte_tokenizer(*extra_tokens: str) -> Any:
    """One token a byte, after a start token. Its small vocabulary keeps every step of a tiny model cheap."""
    names = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.add_tokens(list(extra_tokens))
    tokenizer.chat_template = CHAT_TEMPLATE
    return tokenizer


def save_tiny_llama(folder: Path, layers: int = 2) -> str:
    tokenizer = byte_tokenizer("<think>", "</think>")
    config = tf.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=layers,
        num_attention_heads=2,
        max_position_embeddings=512,
        initializer_range=0.06,
        bos_token_id=0,
        eos_token_id=1,
    )
    torch.manual_seed(0)
    tf.LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_tiny_qwen_vl(folder: Path, layers: int = 2) -> str:
    """Qwen3-VL has native video, writes each frame's time into the prompt, and stacks encoder layers."""
    special = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    plain = byte_tokenizer()
    tokenizer = tf.Qwen2Tokenizer(vocab=plain.get_vocab(), merges=[], eos_token="</s>")
    tokenizer.add_special_tokens({"additional_special_tokens": special})
    start, end, image, video = tokenizer.convert_tokens_to_ids(special)
    template = (
        "{% for m in messages %}{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}"
        "{% else %}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>{% endif %}{% endfor %}{% endfor %}:"
    )
    size = {"shortest_edge": 32 * 32, "longest_edge": 128 * 128}
    tf.Qwen3VLProcessor(
        image_processor=tf.Qwen2VLImageProcessor(
            patch_size=16, size=size, image_mean=[0.5] * 3, image_std=[0.5] * 3
        ),
        video_processor=tf.Qwen3VLVideoProcessor(size={**size, "longest_edge": 8 * 96 * 96}),
        tokenizer=tokenizer,
        chat_template=template,
    ).save_pretrained(folder)
    config = tf.Qwen3VLConfig(
        text_config={
            "vocab_size": len(tokenizer),
            "hidden_size": 128,
            "intermediate_size": 256,
            "num_hidden_layers": layers,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "head_dim": 64,
            "max_position_embeddings": 1024,
            "initializer_range": 0.06,
            "rope_parameters": MROPE,
        },
        vision_config={
            "depth": 2,
            "hidden_size": 64,
            "intermediate_size": 128,
            "num_heads": 2,
            "out_hidden_size": 128,
            "num_position_embeddings": 64,
            "deepstack_visual_indexes": [0],
        },
        image_token_id=image,
        video_token_id=video,
        vision_start_token_id=start,
        vision_end_token_id=end,
    )
    torch.manual_seed(0)
    tf.Qwen3VLForConditionalGeneration(config).to(torch.bfloat16).save_pretrained(folder)
    return str(folder)
