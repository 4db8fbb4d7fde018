# Answer a question about each photograph.
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
engine:
  mm_processor_kwargs: {do_image_splitting: false}
source:
  path: ${job_dir:}/data/photos.parquet
prompt:
  user: "{{ question }} Answer briefly."
  images: image
sampling:
  temperature: 0
  max_tokens: 24
output:
  path: out/vqa
