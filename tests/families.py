"""Tiny random members of the model families that people run. Each function fills a folder and returns it."""

import base64
import json

import torch
import transformers as tf

from omni_batch.doctor.models import MROPE, byte_tokenizer

SMALL = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "initializer_range": 0.06,
}


def parts_template(**placeholders):
    cases = "".join(
        f"{{% if '{kind}' in p.type %}}{text}{{% endif %}}" for kind, text in placeholders.items()
    )
    parts = (
        "{% for p in m.content %}" + cases + "{% if p.type == 'text' %}{{ p.text }}{% endif %}{% endfor %}"
    )
    return "{% for m in messages %}{{ m.role }}: " + parts + "\n{% endfor %}assistant:"


def _save(folder, kind, config):
    torch.manual_seed(0)
    kind.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return str(folder)


def _save_text_model(folder, kind, **options):
    tokenizer = byte_tokenizer()
    tokenizer.save_pretrained(folder)
    config = kind(
        **SMALL | options, vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=1, pad_token_id=1
    )
    return _save(folder, tf.AutoModelForCausalLM, config)


def save_mixture_of_experts(folder):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    return _save_text_model(folder, tf.Qwen3MoeConfig, head_dim=64, **experts)


def save_capped(folder):
    """Gemma 2 caps its logits, here tightly enough to change every one, and has a sliding window."""
    options = {"final_logit_softcapping": 1.0, "sliding_window": 32, "head_dim": 64}
    return _save_text_model(folder, tf.Gemma2Config, **options, query_pre_attn_scalar=64)


def save_hybrid(folder):
    """Granite 4: a Mamba-2 layer, then attention."""
    mamba = {"mamba_n_heads": 4, "mamba_d_head": 64, "mamba_d_state": 16, "mamba_chunk_size": 32}
    dense = {"num_local_experts": 0, "shared_intermediate_size": 128, "attention_multiplier": 0.125}
    dense["logits_scaling"] = 2.0
    return _save_text_model(
        folder, tf.GraniteMoeHybridConfig, layer_types=["mamba", "attention"], **mamba, **dense
    )


def save_gemma3(folder):
    names = {
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
        "image_token": "<image_soft_token>",
    }
    tokenizer = tf.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer("\n", "\n\n", "\n\n\n", "\n\n\n\n").backend_tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens=names,
    )
    tf.Gemma3Processor(
        tf.Gemma3ImageProcessor(size={"height": 56, "width": 56}),
        tokenizer,
        chat_template="{{ bos_token }}" + parts_template(image="<start_of_image>"),
        image_seq_length=4,
    ).save_pretrained(folder)
    layers = {"sliding_window": 32, "layer_types": ["sliding_attention", "full_attention"]}
    config = tf.Gemma3Config(
        text_config=SMALL | layers | {"vocab_size": len(tokenizer), "head_dim": 64},
        vision_config=SMALL | {"image_size": 56, "patch_size": 14},
        mm_tokens_per_image=4,
        **{f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in names.items()},
    )
    config.architectures = ["Gemma3ForConditionalGeneration"]
    config.save_pretrained(folder)
    return str(folder)


def save_qwen3_omni(folder):
    """Without weights; `load_format: dummy` makes them up."""
    names = {
        **{f"{kind}_token": f"<|{kind}_pad|>" for kind in ("image", "audio", "video")},
        **{f"{kind}_bos_token": f"<|{kind}_start|>" for kind in ("vision", "audio")},
        **{f"{kind}_eos_token": f"<|{kind}_end|>" for kind in ("vision", "audio")},
    }
    vocabulary = byte_tokenizer().get_vocab()
    tokenizer = tf.Qwen2Tokenizer(vocab=vocabulary, merges=[], eos_token="</s>", extra_special_tokens=names)
    ids = {name: tokenizer.convert_tokens_to_ids(token) for name, token in names.items()}
    size = {"shortest_edge": 32 * 32, "longest_edge": 96 * 96}
    tf.Qwen3OmniMoeProcessor(
        image_processor=tf.Qwen2VLImageProcessor(patch_size=16, size=size),
        video_processor=tf.Qwen2VLVideoProcessor(patch_size=16, size=size),
        feature_extractor=tf.WhisperFeatureExtractor(feature_size=128),
        tokenizer=tokenizer,
        chat_template=("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"),
    ).save_pretrained(folder)
    experts = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 128}
    thinker = {
        "text_config": SMALL
        | experts
        | {"vocab_size": len(tokenizer), "head_dim": 64, "rope_parameters": MROPE},
        "vision_config": {
            "depth": 2,
            "hidden_size": 64,
            "intermediate_size": 64,
            "num_heads": 2,
            "out_hidden_size": 128,
            "num_position_embeddings": 64,
            "image_size": 128,
            "apply_vit_abs_pos_embed": True,
            "deepstack_visual_indexes": [0],
        },
        "audio_config": {
            "encoder_layers": 1,
            "encoder_attention_heads": 2,
            "encoder_ffn_dim": 64,
            "d_model": 64,
            "output_dim": 128,
            "downsample_hidden_size": 8,
        },
        "position_id_per_seconds": 13,
        **{f"{kind}_token_id": ids[f"{kind}_token"] for kind in ("image", "audio", "video")},
        **{f"{kind}_start_token_id": ids[f"{kind}_bos_token"] for kind in ("vision", "audio")},
        **{f"{kind}_end_token_id": ids[f"{kind}_eos_token"] for kind in ("vision", "audio")},
    }
    config = tf.Qwen3OmniMoeConfig(thinker_config=thinker, enable_audio_output=False)
    config.architectures = ["Qwen3OmniMoeForConditionalGeneration"]
    config.save_pretrained(folder)
    return str(folder)


def _save_mistral(folder, tokenizer_media, model_media):
    """In Mistral's own format, with its own tokenizer, and without weights."""
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    special = [
        getattr(each["token_str"], "value", each["token_str"])
        for each in Tekkenizer.DEPRECATED_SPECIAL_TOKENS
    ]
    special += ["[AUDIO]", "[BEGIN_AUDIO]", "[TRANSCRIBE]"]
    tekken = {
        "config": {
            "pattern": r"\s+|\S+",
            "num_vocab_tokens": 256,
            "default_vocab_size": 256 + 64,
            "default_num_special_tokens": 64,
            "version": "v7",
        },
        "vocab": [
            {"rank": byte, "token_bytes": base64.b64encode(bytes([byte])).decode(), "token_str": None}
            for byte in range(256)
        ],
        "special_tokens": [
            {"rank": n, "token_str": name, "is_control": True} for n, name in enumerate(special)
        ],
    }
    params = {"dim": 128, "n_layers": 1, "head_dim": 64, "hidden_dim": 128, "n_heads": 2, "n_kv_heads": 2}
    params |= {"rope_theta": 1e4, "norm_eps": 1e-5, "vocab_size": 256 + 64, "max_position_embeddings": 1024}
    folder.mkdir(exist_ok=True)
    (folder / "tekken.json").write_text(json.dumps(tekken | tokenizer_media))
    (folder / "params.json").write_text(json.dumps(params | model_media))
    return str(folder)


def save_pixtral(folder):
    encoder = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    encoder |= {
        "num_channels": 3,
        "image_size": 96,
        "patch_size": 16,
        "rope_theta": 1e4,
        "image_token_id": 10,
    }
    return _save_mistral(
        folder, {"image": {"image_patch_size": 16, "max_image_size": 96}}, {"vision_encoder": encoder}
    )


def save_voxtral(folder):
    spectrogram = {"num_mel_bins": 128, "hop_length": 160, "window_size": 400}
    audio = {"sampling_rate": 16_000, "frame_rate": 12.5, "chunk_length_s": 4.0}
    encoder = {"dim": 64, "n_layers": 1, "head_dim": 64, "hidden_dim": 64, "n_heads": 1, "vocab_size": 64}
    encoder |= {"max_source_positions": 200, "audio_encoding_args": spectrogram | {"sampling_rate": 16_000}}
    whisper = {"encoder_args": encoder, "downsample_args": {"downsample_factor": 4}}
    return _save_mistral(
        folder,
        {"audio": audio | {"audio_encoding_config": spectrogram}},
        {"multimodal": {"whisper_model_args": whisper}},
    )
