# Extract typed fields from text, into the struct column `parsed`.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
source:
  path: ${job_dir:}/data/notes.jsonl
prompt:
  user: "Give the city and the weight in kilograms as JSON.\n\n{{ text }}"
sampling:
  temperature: 0
  max_tokens: 64
  structured_outputs:
    json:
      type: object
      properties:
        city: {type: string}
        kilograms: {type: integer}
      required: [city, kilograms]
      additionalProperties: false
output:
  path: out/extract
