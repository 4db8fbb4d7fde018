"""Rendering with no engine: ours, and `LLM.chat`'s."""

import os
from unittest import mock

from vllm import LLM, EngineArgs, SamplingParams
from vllm.renderers import renderer_from_config

from omni_batch.backend.messages import EngineSpec, StageSettings, Work
from omni_batch.config import Limits, Stage
from omni_batch.engine.arguments import vllm_config
from omni_batch.engine.render import RowRenderer, load_processor
from omni_batch.omni import omni_renderer
from tests.preloaded import inspect_models_here

inspect_models_here()


class Ours:
    def __init__(self, model, engine=None, revision=None, **prompt):
        stage = Stage(
            model={"name": model, "revision": revision},
            engine=engine or {},
            prompt={"messages": "any", **prompt},
        )
        self.settings = StageSettings(stage, frozenset(), Limits())
        # Making a config for a CPU sets LD_PRELOAD and more, which later tests' workers would inherit.
        with mock.patch.dict(os.environ):
            self.renderer = omni_renderer(vllm_config(EngineSpec.of(stage), 1, 1 << 33))
        load_processor(self.renderer)
        self._rows = RowRenderer(self.renderer)

    def render(self, *prompts):
        """A Request or a RowError for each."""
        works = [Work(row, prompt, "") for row, prompt in enumerate(prompts)]
        return list(self._rows.render(self.settings, works))


class PromptsOfLLM(LLM):
    """`chat` returns what it would have sent to its engine."""

    def __init__(self, model, **engine):
        with mock.patch.dict(os.environ):
            config = EngineArgs(model, enforce_eager=True, **engine).create_engine_config()
        self.model_config, self.renderer = config.model_config, renderer_from_config(config)

    def get_default_sampling_params(self):
        return SamplingParams()

    def _render_and_add_requests(self, prompts, *args, **kwargs):
        self._prompts = list(prompts)

    def _run_engine(self, *args, **kwargs):
        return self._prompts
