# Transcribe recordings of any length into timed segments, and export SRT and VTT.
model:
  name: openai/whisper-tiny
source:
  path: ${job_dir:}/data/speech.parquet
prompt:
  audio: audio
  timestamps: true
export:
  srt: {as: srt}
  vtt: {as: vtt}
output:
  path: out/subtitles
