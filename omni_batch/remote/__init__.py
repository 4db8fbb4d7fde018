"""The backend for `model.endpoint`: OpenAI-compatible servers in place of a local engine."""
