# Draw four solutions, ask again where one is wrong, judge each, and export training files.
source:
  path: ${job_dir:}/data/sums.jsonl
stages:
  - name: solve
    model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
    prompt: {user: "{{ question }}"}
    sampling: {n: 4, temperature: 0.8, max_tokens: 48}
    function:
      call: omni_batch.examples.grading:ends_with_answer
      columns: {correct: bool}
    retry: {until: solve_correct, attempts: 3}
  - name: judge
    task: score
    model: {name: cross-encoder/ms-marco-MiniLM-L6-v2}
    prompt: {text: "{{ question }}", text_pair: "{{ solve_generation }}"}
export:
  sft: {as: messages, stage: solve, where: solve_accepted, best: judge_score}
  dpo: {as: preference, stage: solve, best: 100 * solve_accepted + judge_score}
output:
  path: out/rejection
