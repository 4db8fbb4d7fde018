# Describe each video in a folder. This model takes images, so it gets sampled frames.
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
engine:
  mm_processor_kwargs: {do_image_splitting: false}
source:
  path: ${job_dir:}/data/videos
prompt:
  user: These are frames of one video. Describe it in one sentence.
  video: video
  video_frames: 4
sampling:
  temperature: 0
  max_tokens: 48
output:
  path: out/video
