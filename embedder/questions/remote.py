"""Asks a judge on an OpenAI-compatible server many questions at once, and never pays for one twice."""

import asyncio
import hashlib
import time
import weakref
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from capcritic.common.awaiting import wait_for
from capcritic.common.console import say
from capcritic.common.photos import Photo
from capcritic.embedder.images.files import open_image
from capcritic.embedder.questions.answer_cache import AnswerCache
from capcritic.embedder.questions.endpoint import Endpoint
from capcritic.embedder.questions.models import RemoteJudge
from capcritic.embedder.questions.probe import message_content, photo_data_url, probe_server
from capcritic.embedder.questions.question import Question
from capcritic.embedder.serving.models import Vectors
from capcritic.embedder.serving.usage import Usage

_LOG_EVERY_SECONDS = 60
_MAX_ENCODED_PHOTOS = 64


class JudgeClient:
    """The client of one judge. Any thread may call `answer`, and the work is done in the process's event loop."""

    def __init__(self, judge: RemoteJudge, cache_folder: Path, replicas: int) -> None:
        """Probes the server. The limit on calls in flight is shared equally among `replicas` such clients."""
        self._endpoint = Endpoint(judge.connection, title=f"The judge of {judge.table} at {judge.connection.url}")
        self._concurrency = max(judge.connection.concurrency // replicas, 1)
        self._free_slots = asyncio.Semaphore(self._concurrency)
        self._calls_in_flight: dict[str, asyncio.Task[Vectors]] = {}
        self._encode_photo = lru_cache(_MAX_ENCODED_PHOTOS)(_start_encoding)
        wait_for(self._start(judge, cache_folder))

        self.fingerprint = hashlib.sha256(self._dialect.identity.encode()).hexdigest()
        self._usage_log = _UsageLog(self._endpoint.title, self.usage)
        weakref.finalize(self, self._usage_log.write)  # This also runs when the process exits.

    @property
    def usage(self) -> Usage:
        return self._endpoint.usage

    def answer(self, questions: Sequence[Question]) -> list[Vectors]:
        """Returns the probabilities of each question's answers. Raises `RewardError` if any question fails."""
        return wait_for(self._answer_all(questions))

    async def _start(self, judge: RemoteJudge, cache_folder: Path) -> None:
        self._dialect = await probe_server(self._endpoint, judge)
        # The URL counts here, because two servers may give different models the same name.
        self._cache = AnswerCache(cache_folder, f"{judge.connection.url} {self._dialect.identity}")

    async def _answer_all(self, questions: Sequence[Question]) -> list[Vectors]:
        distinct_questions = {question.key: question for question in questions}
        waiting = iter(distinct_questions.items())
        probabilities = {}

        async def answer_until_none_wait() -> None:
            for key, question in waiting:
                probabilities[key] = await self._answer_one(question)

        workers = [asyncio.create_task(answer_until_none_wait()) for _ in range(self._concurrency)]
        try:
            await asyncio.gather(*workers)
        finally:
            # After a failure or a deadline, no further call starts.
            for worker in workers:
                worker.cancel()
        return [probabilities[question.key] for question in questions]

    async def _answer_one(self, question: Question) -> Vectors:
        known = self._find_known(question)
        if known is None:
            await self._free_slots.acquire()
            known = self._find_known(question)  # Another request may have asked it during the wait.
            if known is None:
                return await asyncio.shield(self._start_call(question))
            self._free_slots.release()

        self.usage.cached += 1
        if isinstance(known, asyncio.Task):
            return await asyncio.shield(known)
        return known

    def _find_known(self, question: Question) -> Vectors | asyncio.Task[Vectors] | None:
        """Returns the call that is asking the question right now, or else its stored answer, or else None."""
        return self._calls_in_flight.get(question.key) or self._cache.get(question)

    def _start_call(self, question: Question) -> asyncio.Task[Vectors]:
        """Starts a call in the slot that the caller has acquired.

        The call goes on if its caller gives up, since it is paid for either way, and a retried request needs it.
        """

        def finish(call: asyncio.Task[Vectors]) -> None:
            del self._calls_in_flight[question.key]
            self._free_slots.release()
            call.exception()  # asyncio would otherwise print the error of a call whose caller has given up.
            self._usage_log.write_if_due()

        call = asyncio.create_task(self._call_and_store(question))
        self._calls_in_flight[question.key] = call
        call.add_done_callback(finish)
        return call

    async def _call_and_store(self, question: Question) -> Vectors:
        photo_url = await self._photo_url(question.photo) if question.photo else None
        content = message_content(question.context + question.text, photo_url)

        async def attempt() -> Vectors:
            reply = await self._endpoint.complete(self._dialect.model, content, self._dialect.options)
            return self._dialect.read(reply, question.answers)

        probabilities = await self._endpoint.with_retries(attempt)
        self._cache.put(question, probabilities)
        return probabilities

    async def _photo_url(self, photo: Photo) -> str:
        try:
            return await self._encode_photo(photo)
        except Exception:
            self._encode_photo.cache_clear()  # The file may be readable next time.
            raise


class _UsageLog:
    """Prints what a judge has cost so far, whenever that has changed."""

    def __init__(self, title: str, usage: Usage) -> None:
        self._title = title
        self._usage = usage
        self._logged_at = time.monotonic()
        self._logged_text = usage.describe()

    def write(self) -> None:
        self._logged_at = time.monotonic()
        text = self._usage.describe()
        if text != self._logged_text:
            self._logged_text = text
            say(f"{self._title}: {text}.")

    def write_if_due(self) -> None:
        if time.monotonic() - self._logged_at > _LOG_EVERY_SECONDS:
            self.write()


def _start_encoding(photo: Photo) -> asyncio.Future[str]:
    """Starts encoding a photo in another thread. All the questions about that photo wait for the same future."""
    return asyncio.get_running_loop().run_in_executor(None, lambda: photo_data_url(open_image(photo)))
