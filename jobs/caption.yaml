# Caption photographs, and embed each image and each caption in the same pass.
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
engine:
  mm_processor_kwargs: {do_image_splitting: false} # one tile an image, not up to 17
source:
  path: ${job_dir:}/data/photos.parquet
prompt:
  user: Describe this photograph in one sentence.
  images: image
sampling:
  temperature: 0
  max_tokens: 64
embeddings:
  image_vec: {of: encoder, pool: mean}
  caption_vec: {of: hidden, span: output, pool: mean}
output:
  path: out/caption
