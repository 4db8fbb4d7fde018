# Steer each answer with tensors from its own row, read by a logits processor.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
engine:
  logits_processors: [omni_batch.examples.steering:Steering]
source:
  path: ${job_dir:}/data/steering.jsonl
prompt:
  text: The colour of the sky is
  additional_information: [token_ids, boosts]
sampling:
  temperature: 0
  max_tokens: 1
output:
  path: out/steer
