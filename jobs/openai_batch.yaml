# Answer an OpenAI batch file. The output folder also gets responses.jsonl.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
source:
  path: ${job_dir:}/data/requests.jsonl
prompt:
  request: body
output:
  path: out/openai_batch
