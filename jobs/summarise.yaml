# Two stages: transcribe each clip, then have a language model name its topic.
source:
  path: ${job_dir:}/data/speech.parquet
stages:
  - name: transcript
    model: {name: openai/whisper-tiny}
    prompt: {audio: audio}
  - name: summary
    model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
    prompt:
      user: "Summarise in a few words: {{ transcript_generation }}"
    sampling: {temperature: 0, max_tokens: 32}
output:
  path: out/summarise
