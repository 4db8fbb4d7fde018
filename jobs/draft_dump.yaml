# Store what a draft model is trained on: three layers' states, the top tokens, and the assistant's mask.
task: likelihood
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
source:
  path: ${job_dir:}/data/chats.jsonl
prompt:
  messages: messages
sampling:
  logprobs: 20
embeddings:
  states: {pool: none, layer: [2, 15, 27], dtype: bfloat16}
output:
  path: out/draft_dump
  format: arrow
  include: [prompt_token_ids, loss_mask, top_token_ids, top_logprobs]
