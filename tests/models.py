"""The models that tests run: real ones where answers matter, tiny random ones elsewhere."""

VISION = "HuggingFaceTB/SmolVLM-256M-Instruct"
TEXT = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPEECH = "openai/whisper-tiny"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def save_tiny_llava(folder):
    """LLaVA is among the models that take stored encoder outputs in place of images."""
    import torch
    import transformers as tf
    from safetensors.torch import load_file, save_file

    from omni_batch.doctor.models import byte_tokenizer

    tokenizer = byte_tokenizer("<image>")
    tf.LlavaProcessor(
        image_processor=tf.CLIPImageProcessor(size={"shortest_edge": 56}, crop_size=56),
        tokenizer=tokenizer,
        patch_size=14,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    ).save_pretrained(folder)
    small = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = tf.LlavaConfig(
        vision_config=tf.CLIPVisionConfig(image_size=56, patch_size=14, **small),
        text_config=tf.LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=256, **small),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    torch.manual_seed(0)
    tf.LlavaForConditionalGeneration(config).to(torch.bfloat16).save_pretrained(folder)
    # vLLM knows the tower's weights by the names that published checkpoints have.
    file = f"{folder}/model.safetensors"
    save_file(
        {k.replace("vision_tower.", "vision_tower.vision_model."): v for k, v in load_file(file).items()},
        file,
    )
    return str(folder)
