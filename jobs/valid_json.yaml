# Ask again, with more room, where a JSON answer is cut off or does not parse.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
source:
  path: ${job_dir:}/data/notes.jsonl
prompt:
  user: "Give the city as JSON.\n\n{{ text }}"
sampling:
  temperature: 0
  max_tokens: 4
  structured_outputs:
    json:
      type: object
      properties: {city: {type: string}}
      required: [city]
      additionalProperties: false
retry:
  until: parsed is not none
  sampling: {max_tokens: 64, temperature: 0.3}
export:
  valid: {as: rows, where: accepted}
output:
  path: out/valid_json
