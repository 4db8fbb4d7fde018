# Cut a folder of texts into overlapping chunks, and embed each.
task: embed
model:
  name: sentence-transformers/all-MiniLM-L6-v2
source:
  path: ${job_dir:}/data/articles
split: {column: text, by: tokens, size: 48, overlap: 8}
prompt:
  text: "{{ text }}"
output:
  path: out/retrieval
