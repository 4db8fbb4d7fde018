# Give each text its perplexity, such as to filter a corpus by.
task: likelihood
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
source:
  path: ${job_dir:}/data/notes.jsonl
prompt:
  text: "{{ text }}"
  truncate: right
output:
  path: out/perplexity
