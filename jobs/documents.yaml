# Read each page of PDFs and TIFFs into typed JSON, then summarise each document.
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
engine:
  mm_processor_kwargs: {do_image_splitting: false}
  structured_outputs_config: {backend: xgrammar, disable_any_whitespace: true}
source:
  path: ${job_dir:}/data/documents
stages:
  - name: page
    split: {column: document, by: pages, dpi: 100}
    prompt: {user: "Copy this page's heading exactly, as JSON.", images: document}
    sampling:
      temperature: 0
      max_tokens: 64
      structured_outputs:
        json:
          type: object
          properties: {heading: {type: string, maxLength: 30}}
          required: [heading]
          additionalProperties: false
  - name: summary
    gather: true
    prompt:
      user: "A document has these headings: {{ page_parsed | join(', ', 'heading') }}. What is it about?"
    sampling: {temperature: 0, max_tokens: 32}
output:
  path: out/documents
