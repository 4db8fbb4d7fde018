# The job that began half_done/. Its numbers are floats, which the first release hashed as it found them.
model: {name: model}
source: {path: rows.jsonl}
stages:
  - name: draft
    prompt: {user: "{{ q }}", function: {call: "tests.stand_in:without_skips", reads: [q]}}
    sampling: {temperature: 1.0, seed: 7}
  - name: final
    prompt: {user: "Check {{ draft_generation }}", truncate: left, per_row: {sampling: own}}
    sampling:
      temperature: 0.0
      structured_outputs: {json: {properties: {answer: {type: string}}}}
output: {path: half_done, part_rows: 4}
run: {max_error_rate: 0.5}
