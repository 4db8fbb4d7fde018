"""Put on a worker's path by the tests, this lets vLLM's GPU model runner, V2, run on a CPU."""

import os
import types

os.environ.update(TRITON_INTERPRET="1", VLLM_USE_V2_MODEL_RUNNER="1")

import triton.backends

inactive = types.SimpleNamespace(is_active=lambda: False)
triton.backends.backends["cpu"] = types.SimpleNamespace(driver=inactive, compiler=None)
