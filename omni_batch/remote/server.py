"""One server: whether it is up, how much it takes, and whether a failure is its fault or the row's."""

import asyncio
import logging
import random
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any

from omni_batch.backend.messages import StageSettings
from omni_batch.columns.table import Answer, Widths
from omni_batch.errors import JobError, RowError
from omni_batch.records import Prompt
from omni_batch.remote.answers import read_answer
from omni_batch.remote.bodies import HttpRequest, http_request, probe
from omni_batch.remote.client import Client, Failure
from omni_batch.remote.concurrency import Concurrency

FIRST_BACKOFF_S, LONGEST_BACKOFF_S = 0.05, 10
# Failures of one request, on a server that answers others, before it is the row's error.
MOST_FAILURES = 8
# After so many overloads of one request, each is a failure of it if a harmless one is then answered.
BLAMELESS_OVERLOADS = 4
# An answer arrives whole, after its wait in the server's queue and all of its tokens.
STALLS_FOR_AN_ANSWER = 6
LISTING_TIMEOUT_S = 60

log = logging.getLogger(__name__)


def backoff_s(failures: int) -> float:
    return min(FIRST_BACKOFF_S * 2 ** min(failures, 20), LONGEST_BACKOFF_S) * random.uniform(0.5, 1)


@dataclass(slots=True)
class Setbacks:
    """Of one request so far, on any server."""

    failures: int = 0
    overloads: int = 0


class Server:
    def __init__(self, url: str, key: str | None, settings: StageSettings, stall_s: float, most: int) -> None:
        self.url, self.client, self.concurrency = url, Client(url, key), Concurrency(most, monotonic())
        self.is_up = False
        self.in_flight = 0
        self.context: int | None = None
        self.failure: Failure | None = None  # the latest, if nothing has been answered since
        self.resume_at = 0.0
        self._settings, self._stage, self._stall_s, self._most = settings, settings.stage, stall_s, most
        self._listing_s = min(stall_s, LISTING_TIMEOUT_S)
        self._probe = probe(self._stage)
        self._checks: dict[tuple[bool, bool], asyncio.Task[Failure | None]] = {}
        self._answered_at = self._slowed_at = self._patient_until = self._failed_at = 0.0
        self._heard_at, self._overloads = monotonic(), 0

    @property
    def is_hopeless(self) -> bool:
        return self.failure is not None and not self.in_flight and self._failed_at > self._patient_until

    def has_room(self, now: float) -> bool:
        return self.is_up and now >= self.resume_at and self.concurrency.has_room(self.in_flight, now)

    async def greet(self) -> Widths:
        """Raises JobError for a wrong key or model, and Failure if the server does not work now."""
        try:
            listed = await self._models()
            model = self._stage.model
            is_listed = (model.adapter or model.name) in listed
            if is_listed and (missing := [name for name in model.adapters if name not in listed]):
                raise JobError(f"model.adapters: {self.url} does not serve {missing[0]!r}.")
            self.context = listed.get(model.name)
            # Hosted servers also answer to names that they do not list.
            is_sure = is_listed and self._stage.kind.generates and not self._answered_at
            answer = Answer() if is_sure else await self._ask_probe(listed, is_listed)
        except Failure as failure:
            self._note_outage(failure)
            raise
        if self.failure:
            log.warning("%s is up.", self.url)
        self.is_up, self.failure = True, None
        vector = answer.probabilities if answer.embedding is None else answer.embedding
        return Widths(pooled=1 if vector is None else len(vector))

    async def has_gone_silent(self) -> bool:
        """A machine that froze or lost power closes no connection."""
        if not self.in_flight:
            self._heard_at = monotonic()
        if monotonic() - self._heard_at < self._listing_s:
            return False
        asked_at = monotonic()
        try:
            await self._models()
        except Failure as failure:
            if self._heard_at < asked_at:
                self._note_outage(failure)
                return True
        self._heard_at = monotonic()
        return False

    async def outcome(self, prompt: Prompt, setbacks: Setbacks) -> Answer | RowError | Failure:
        """A Failure means that the request is to be sent again. It is counted in `setbacks`."""
        try:
            return await self._ask(prompt)
        except RowError as error:
            return error
        except Failure as error:
            failure, failed_at = error, monotonic()
        if failure.is_overload:
            setbacks.overloads += 1
            if setbacks.overloads <= BLAMELESS_OVERLOADS:
                return failure
            if (check := await self._check(prompt)) and not check.is_refusal:
                return failure
            setbacks.failures += 1
            return _unless_last(failure, setbacks)
        refused = RowError("validate", f"the server refused the request: {failure}")
        if failure.is_refusal:
            # The lines of a batch file differ too much for one of them to condemn the job.
            is_first = not (self._answered_at or self._stage.prompt.request)
            if is_first and str(await self._check(prompt)) == str(failure):
                raise JobError(f"model.endpoint: {self.url} refuses every request of this job: {failure}")
            return refused
        if failure.status and not failure.is_denial:
            await asyncio.sleep(backoff_s(setbacks.failures))
        setbacks.failures += 1
        is_sound = self._answered_at > failed_at and not failure.is_denial
        if not is_sound and (check := await self._check(prompt)) and not check.is_refusal:
            return refused if check.is_denial and self.is_up else failure
        if failure.status == 403:  # some hosts moderate so
            return refused
        return _unless_last(failure, setbacks)

    async def _ask(self, prompt: Prompt) -> Answer:
        request = await asyncio.to_thread(self._request, prompt) if prompt.media else self._request(prompt)
        sent_at = monotonic()
        try:
            response = await self.client.post(request, STALLS_FOR_AN_ANSWER * self._stall_s)
            answer = self._read(prompt, response)
        except Failure as failure:
            if not failure.is_refusal:
                self._slow_down(failure, sent_at)
            raise
        self._answered_at = self._heard_at = monotonic()
        self._overloads, self.failure = 0, None if self.is_up else self.failure
        tokens = (answer.num_prompt_tokens or 0) + (answer.num_output_tokens or 0)
        self.concurrency.note_answer(tokens, self._answered_at)
        return answer

    def _request(self, prompt: Prompt) -> HttpRequest:
        try:
            return http_request(self._settings, prompt)
        except (ValueError, TypeError, LookupError) as error:  # a row's own settings may hold anything
            raise RowError("validate", f"the request cannot be made: {error!r}") from None

    def _read(self, prompt: Prompt, response: Any) -> Answer:
        try:
            return read_answer(self._settings, prompt, response)
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise Failure(f"the response holds no answer: {error!r}", 200) from None

    def _slow_down(self, failure: Failure, sent_at: float) -> None:
        now, pause_s = monotonic(), failure.retry_after_s
        self._note_failure(failure)
        # Requests that were sent together fail together, and count as one.
        if failure.is_overload and sent_at >= self._slowed_at:
            self.concurrency.note_overload(self.in_flight, now)
            pause_s = pause_s or backoff_s(self._overloads)
            self._slowed_at, self._overloads = now, self._overloads + 1
        self.resume_at = max(self.resume_at, now + pause_s)

    async def _check(self, like: Prompt) -> Failure | None:
        """How the server fares with a harmless request. Rows that fail together share one."""
        form = like.is_speech, like.messages is None
        if form not in self._checks or self._checks[form].done():
            self._checks[form] = asyncio.create_task(self._checked(probe(self._stage, like)))
        return await asyncio.shield(self._checks[form])

    async def _checked(self, harmless: Prompt) -> Failure | None:
        began = monotonic()
        try:
            with suppress(RowError):
                await self._ask(harmless)
            return None
        except Failure as error:
            failure = error
        if failure.is_denial:
            listed: dict[str, Any] = {}
            with suppress(Failure):
                listed = await self._models()
            is_listed = self._stage.model.name in listed
            if is_listed and self._stage.prompt.request and failure.status in (404, 405, 501):
                return failure  # the server is well, and does not serve this line's URL
            self._raise_if_wrong(failure, listed)
        elif failure.is_refusal or failure.is_overload or self._answered_at > began:
            return failure
        self._probe = harmless
        self._note_outage(failure)
        return failure

    async def _ask_probe(self, listed: dict[str, Any], is_listed: bool) -> Answer:
        try:
            return await self._ask(self._probe)
        except RowError:
            return Answer()
        except Failure as failure:
            names_model = not is_listed and self._stage.model.name in str(failure)
            if failure.is_denial or (failure.is_refusal and (names_model or self._stage.kind.pools)):
                self._raise_if_wrong(failure, listed)
            elif failure.is_refusal:
                return Answer()
            raise

    def _raise_if_wrong(self, failure: Failure, listed: dict[str, Any]) -> None:
        """A proxy may answer 404 while the server behind it restarts, so what has worked is not wrong."""
        if failure.status == 401 or (failure.status == 403 and not self._answered_at):
            raise JobError(f"model.api_key_env: {self.url} wants another key. {failure}")
        if not self._answered_at:
            name = self._stage.model.name
            served = (
                f" It serves {', '.join(list(listed)[:10])}." if listed else " Its URL usually ends in /v1."
            )
            asked = f"`task: {self._stage.task}` for {name!r}"
            raise JobError(f"model.name: {self.url} does not answer {asked}.{served} {failure}")

    async def _models(self) -> dict[str, int | None]:
        """The context length of each model that the server lists. Raises Failure if nothing answers."""
        try:
            listing = await self.client.get("models", self._listing_s)
            return {str(each["id"]): each.get("max_model_len") for each in listing["data"]}
        except Failure as failure:
            if not failure.status:
                raise
            self.resume_at = max(self.resume_at, monotonic() + failure.retry_after_s)
            await asyncio.sleep(failure.retry_after_s)
        except LookupError, TypeError, AttributeError:
            pass
        return {}

    def _note_failure(self, failure: Failure) -> None:
        self._failed_at = monotonic()
        if self.failure is None:
            self._patient_until = self._failed_at + self._stall_s + failure.retry_after_s
        self.failure = failure

    def _note_outage(self, failure: Failure) -> None:
        if self.is_up or self.failure is None:
            log.warning("%s is down, and is tried until it answers: %s", self.url, failure)
        self.is_up = False
        self._note_failure(failure)


def _unless_last(failure: Failure, setbacks: Setbacks) -> Failure | RowError:
    if setbacks.failures < MOST_FAILURES:
        return failure
    return RowError("engine", f"the server failed on this request {setbacks.failures} times: {failure}")
