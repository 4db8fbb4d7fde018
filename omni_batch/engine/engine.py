"""vLLM's engine, fed rendered rows and giving back results."""

import copy
import itertools
import traceback
from dataclasses import dataclass, field
from typing import Any

from vllm import LLMEngine, PoolingRequestOutput, SamplingParams
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.exceptions import EngineDeadError

from omni_batch.backend.messages import Launch, Report, Result, StageSettings
from omni_batch.engine.adapters import load_adapters
from omni_batch.engine.capture import KEEP_STATES
from omni_batch.engine.load import Load
from omni_batch.engine.media_cache import MediaSender
from omni_batch.engine.outputs import Outputs
from omni_batch.engine.parameters import Parameters
from omni_batch.engine.parsing import parser_of
from omni_batch.engine.ranks import check_ranks_agree
from omni_batch.engine.render import Rendered
from omni_batch.engine.scoring import TARGETS
from omni_batch.errors import RowError, RunError
from omni_batch.omni import OmniProcessor


@dataclass(slots=True)
class Flight:
    """A row inside the engine: one engine request for each piece of each sample."""

    request: Rendered
    uncached: bool = False  # a second try, which shares nothing with other rows and so misses no state
    num_pieces: int = 0
    engine_ids: list[str] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)
    unfinished: int = 0
    params: Any = None  # of its latest engine request


class Engine:
    def __init__(self, launch: Launch, renderer: Any) -> None:
        self._renderer = renderer
        self._llm = LLMEngine.from_vllm_config(renderer.config, UsageContext.LLM_CLASS)
        self._load = Load(self._llm)
        OmniProcessor.install(self._llm)
        check_ranks_agree(self._llm, launch.engine.layers)
        self._media = MediaSender(self._llm)
        self._to_core, self._llm.engine_core.add_request = self._llm.engine_core.add_request, self._send
        self._adapters = load_adapters(self._llm, launch.engine)
        self._ids = map(str, itertools.count())
        self._llm.input_processor.assign_request_id = _keep_id
        self._running: dict[str, tuple[Flight, int]] = {}
        self._finished: list[Flight] = []
        self._refused: list[Result] = []
        self._released: list[int] = []
        self._retrying: set[int] = set()
        self.use(launch.settings)

    @property
    def busy(self) -> bool:
        return bool(self._running)

    def use(self, settings: StageSettings) -> None:
        stage = settings.stage
        self._captures = bool(stage.embeddings) or stage.kind.scores_tokens
        self._parameters = Parameters(self._llm.model_config, settings)
        self._parser = parser_of(self._renderer, stage)
        self._outputs = Outputs(self._renderer, settings, self._parser)
        # Blocks cached so far were not seen by the new capture.
        if not self._llm.reset_prefix_cache():
            raise RunError("the engine could not clear its prefix cache between stages")
        wanted = {name: embedding.model_dump() for name, embedding in stage.embeddings.items()}
        top_k = stage.top_k if stage.kind.scores_tokens else None
        self._shares_prefixes = self._llm.collective_rpc("start_capture", args=(wanted, top_k))[0]

    def add(self, request: Rendered) -> None:
        flight = Flight(request, request.request_id in self._retrying, len(request.pieces))
        try:
            for piece, params in self._engine_requests(flight):
                self._submit(flight, piece, params)
        except EngineDeadError, MemoryError:
            raise
        except Exception as error:  # vLLM's checks, and those of the user's logits processors
            self._llm.abort_request(flight.engine_ids, internal=True)
            self._running = {key: value for key, value in self._running.items() if value[0] is not flight}
            self._take([(engine_id, 0, 0) for engine_id in flight.engine_ids])
            self._refused.append(Result(request.request_id, error=RowError("validate", str(error))))
            self._released.append(request.request_id)
        if not request.language:
            request.pieces = []  # the engine holds the media now

    def step(self) -> list[int]:
        """Advance the engine by one step. Returns the ids of the requests that have left it."""
        for output in self._llm.step() if self._running else ():
            if _finish_reason(output) == "abort":  # our own aborts give no output
                raise RuntimeError("the engine was told to shut down")
            flight, place = self._running.pop(output.request_id)
            flight.outputs[place] = output
            self._load.note_finished(output)
            flight.unfinished -= 1
            if flight.unfinished:
                continue
            if flight.request.language and _finish_reason(output) != "error":
                self._transcribe(flight)
            else:
                self._finished.append(flight)
                self._released.append(flight.request.request_id)
        released, self._released = self._released, []
        return released

    def collect(self) -> Report:
        """Results so far. Fetching embeddings makes the device wait, so it is done for many rows at once."""
        flights, self._finished = self._finished, []
        results, self._refused = self._refused, []
        again = []
        captures = iter(self._take([span for flight in flights for span in self._spans(flight)]))
        for flight in flights:
            mine: list[Any] = [next(captures, {}) for _ in flight.outputs]
            # The engine refuses a request whose media it no longer holds.
            lost_media = flight.request.media_bytes and "error" in map(_finish_reason, flight.outputs)
            if flight.uncached or not (None in mine or lost_media):
                results.append(self._result(flight, mine))
                continue
            if lost_media:
                self._media.reset()
            again.append(flight.request.request_id)
        self._retrying.update(again)
        self._retrying.difference_update(result.request_id for result in results)
        return Report(results, again=again, load=self._load.take())

    def _engine_requests(self, flight: Flight) -> list[tuple[dict[str, Any], Any]]:
        request = flight.request
        if slot := request.language:
            choice = SamplingParams(temperature=0, max_tokens=1, allowed_token_ids=slot.token_ids)
            return [(slot.question(request.pieces[0]), choice)]
        samples = self._parameters.for_row(request.sampling, request.identity)
        if self._parser:
            for params in samples:
                self._parser.adjust(params, request.chat)
        for params in samples if self._captures else ():
            if flight.uncached or not self._shares_prefixes:
                params.skip_reading_prefix_cache = True
            # Only this process sees a stop string, by when the engine may be any number of steps ahead.
            if flight.uncached or params.stop or self._llm.vllm_config.max_concurrent_batches > 2:
                params.extra_args = (params.extra_args or {}) | {KEEP_STATES: True}
        return [(piece, params) for params in samples for piece in request.pieces]

    def _submit(self, flight: Flight, piece: dict[str, Any], params: Any) -> None:
        request = flight.request
        if "second_text_start" in piece:
            params = copy.copy(params)
            params.extra_kwargs = {"compressed_token_type_ids": piece["second_text_start"]}
        if TARGETS in piece:
            params = copy.copy(params)
            params.extra_args = (params.extra_args or {}) | {TARGETS: piece[TARGETS]}
        key = next(self._ids)
        adapter = self._adapters.get(request.adapter or "")
        self._sending = request
        engine_id = self._llm.add_request(key, piece, params, lora_request=adapter, priority=request.priority)
        self._running[key] = (flight, len(flight.outputs))
        flight.engine_ids.append(engine_id)
        flight.outputs.append(None)
        flight.unfinished += 1
        flight.params = params

    def _send(self, engine_request: Any) -> None:
        """The last step of vLLM's `add_request`, once all its checks have passed."""
        if self._parser:
            self._parser.inform(engine_request, self._sending.chat)
        try:
            self._media.strip(engine_request.mm_features or [])
            self._to_core(engine_request)
        except Exception:
            self._llm.abort_request([engine_request.request_id], internal=True)
            self._media.reset()
            raise

    def _transcribe(self, flight: Flight) -> None:
        """Put the language that the model chose into the prompt, and send the row in again."""
        request = flight.request
        assert request.language is not None
        self._take(self._spans(flight))
        token = flight.outputs[0].outputs[0].token_ids[0]
        request.pieces = [request.language.filled(request.pieces[0], token)]
        request.remaining = [piece._replace(language_token=token) for piece in request.remaining]
        request.language = None
        self.add(request)

    def _spans(self, flight: Flight) -> list[tuple[str, int, int]]:
        if not self._captures:
            return []
        return [
            (engine_id, len(output.prompt_token_ids), max(len(output.outputs[0].token_ids) - 1, 0))
            for engine_id, output in zip(flight.engine_ids, flight.outputs, strict=True)
        ]

    def _take(self, spans: list[tuple[str, int, int]]) -> list[Any]:
        return self._llm.collective_rpc("take_captured", args=(spans,))[0] if spans and self._captures else []

    def _result(self, flight: Flight, captures: list[Any]) -> Result:
        request, size = flight.request, flight.num_pieces
        try:
            if None in captures:
                raise RowError("engine", "the captured states do not line up with the row's tokens and media")
            samples = [
                self._outputs.answer(
                    flight.outputs[start : start + size],
                    captures[start : start + size],
                    flight.params,
                    request,
                )
                for start in range(0, len(captures), size)
            ]
        except RowError as error:
            return Result(request.request_id, error=error)
        except Exception as error:  # a parser, or the model's own clean-up, may fail on any answer
            traceback.print_exc()
            cause = f"the answer could not be read: {type(error).__name__}: {error}"
            return Result(request.request_id, error=RowError("engine", cause))
        for sample in samples:
            sample.truncated = request.truncated
        return Result(request.request_id, samples, remaining=request.remaining)


def _keep_id(engine_request: Any) -> None:
    """Ours are unique already, and vLLM's random suffix costs a system call for each."""
    engine_request.external_req_id = engine_request.request_id


def _finish_reason(output: Any) -> str | None:
    if isinstance(output, PoolingRequestOutput):
        return "error" if output.error else None
    return output.outputs[0].finish_reason
