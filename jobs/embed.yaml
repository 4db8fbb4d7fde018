# Embed each text with an embedding model.
task: embed
model:
  name: sentence-transformers/all-MiniLM-L6-v2
source:
  path: ${job_dir:}/data/notes.jsonl
prompt:
  text: "{{ text }}"
output:
  path: out/embed
