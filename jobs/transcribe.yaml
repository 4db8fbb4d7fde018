# Transcribe speech of any length, in any language that the model knows.
model:
  name: openai/whisper-tiny
source:
  path: ${job_dir:}/data/speech.parquet
prompt:
  audio: audio
output:
  path: out/transcribe
