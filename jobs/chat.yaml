# Regenerate the last assistant turn of each conversation.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
source:
  path: ${job_dir:}/data/chats.jsonl
prompt:
  messages: messages
sampling:
  temperature: 0.3
  seed: 0
  max_tokens: 64
output:
  path: out/chat
