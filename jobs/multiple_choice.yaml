# Pick each question's likeliest answer. `choice` can then be compared with the column `right`.
task: likelihood
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
source:
  path: ${job_dir:}/data/questions.jsonl
prompt:
  text: "Question: {{ question }}\nAnswer:"
  choices: options
output:
  path: out/multiple_choice
