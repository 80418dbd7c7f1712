"""`capcritic serve`, from its arguments to a server that stops cleanly."""

import asyncio
import gc
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

import uvicorn
import uvloop

from capcritic.common.console import say, tell
from capcritic.common.errors import CapcriticError, SettingError, listed
from capcritic.common.hosts import is_loopback
from capcritic.common.readers import read_references
from capcritic.common.readers.rows import Row
from capcritic.common.tokenizer import tokenizer_named
from capcritic.embedder.serving.models import ServerPlan
from capcritic.reward_server.http.app import create_app
from capcritic.reward_server.http.catalog import ServiceSettings
from capcritic.reward_server.http.client import key_from
from capcritic.reward_server.http.core import RewardService
from capcritic.reward_server.http.gate import Access
from capcritic.reward_server.http.limits import HEADER_SECONDS
from capcritic.reward_server.rewards.base import fingerprint_of
from capcritic.reward_server.rewards.default import LONG, announce, default_reward
from capcritic.reward_server.rewards.language_check import require_readable
from capcritic.reward_server.rewards.registry import set_tables
from capcritic.reward_server.sets.caption_set import CaptionSet
from capcritic.reward_server.sets.reading import photos_if_wanted, set_of
from capcritic.reward_server.sets.store import DiskStore, RedisStore, SetStore
from capcritic.reward_server.sets.summary import SetSummary
from capcritic.services.cluster.secret_files import with_redis_password
from capcritic.services.options import ServeOptions, default_store
from capcritic.services.serve.connection import protocol_with_header_deadline
from capcritic.services.serve.pool import plan_server, served_rewards, serving_pool
from capcritic.services.serve.workers import run_workers
from capcritic.services.train.run_references import kept_references

# Longer than clients keep an idle connection, so that it is they who close it, and never in mid-request.
_KEEP_ALIVE_SECONDS = 75
_SECONDS_BETWEEN_LOOKS = 1


def serve(options: ServeOptions) -> None:
    if options.ray and options.workers > 1:
        raise SettingError("--workers is for a server without --ray. Give Ray more with --reward-actors.")
    tokenizer = tokenizer_named(options.tokenizer)
    redis, folder = with_redis_password(options.redis), options.store or default_store()
    with closing(_bound_socket(options.host, options.port)) as listener:
        access = _access(listener.getsockname()[0], options.no_auth)
        store = _opened(place := redis or folder / "reference-sets")  # A wrong one fails before any long work.
        rows = _read_references(options)
        rewards = served_rewards(options.rewards or _unnamed_rewards(rows), options.overrides or ())
        require_readable(rewards.values(), [row.captions for row in rows or ()])
        needs_photos = any("photo" in reward.needs for reward in rewards.values())
        photos = photos_if_wanted(rows, options.references, options.images, needs_photos) if rows else []
        default = set_of(rows, tokenizer, photos=photos, settings=set_tables(rewards)) if rows else None
        plan = plan_server(rewards, options, redis or folder.absolute())
        fingerprints = {name: fingerprint_of(reward, plan.fingerprints) for name, reward in rewards.items()}
        extract, by_digest = options.reading.extract, {photo.digest: photo for photo in photos}
        settings = ServiceSettings(rewards, fingerprints, tokenizer, options.max_sets, extract, by_digest)
        server = _Server(options, settings, access, plan, default, place)
        with suppress(KeyboardInterrupt):
            if options.workers == 1:
                server.run(listener, say, store)
            else:
                signal.signal(signal.SIGTERM, signal.default_int_handler)
                run_workers(server.run, listener, options.workers)
    say("Stopped.")


@dataclass(frozen=True)
class _Server:
    """All that a worker needs, so that one which starts later has the same references, code and models."""

    options: ServeOptions
    settings: ServiceSettings
    access: Access
    plan: ServerPlan
    default: CaptionSet | None
    store_place: Path | str = field(repr=False)

    def run(self, listener: socket.socket, on_ready: Callable[[str], None], store: SetStore | None = None) -> None:
        with serving_pool(self.options, self.plan) as (pool, check_models):
            # uvicorn drains, then raises the signal again. This lets the pool close after that.
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            service = RewardService(self.settings, store or _opened(self.store_place), pool, check_models)
            uvloop.run(self._answer(service, listener, on_ready))

    async def _answer(self, service: RewardService, listener: socket.socket, on_ready: Callable[[str], None]) -> None:
        options = self.options
        deadline, file = options.deadline, options.references.absolute().name if options.references else None
        with closing(service.lanes):
            await service.start(self.default, f"{file}, {options.split}" if options.split else file)
            # The event loop waits this long for the GIL after each system call, while a thread is scoring.
            sys.setswitchinterval(0.0005)
            config = uvicorn.Config(
                create_app(service, self.access, deadline),
                http=protocol_with_header_deadline(min(deadline, HEADER_SECONDS)),
                ws="none",
                proxy_headers=False,
                log_level="warning",
                access_log=False,
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
                timeout_graceful_shutdown=int(deadline) + 2,
            )
            gc.freeze()  # Or a collection would walk every reference and module, and hold up all requests meanwhile.
            listener.listen()
            host, port = listener.getsockname()[:2]
            place = f"Serving on http://{f'[{host}]' if ':' in host else host}:{port}, with its manual at /docs."
            is_waiting = options.run and not self.default
            waiting = [f"The default reference set will be the training captions of {options.run}."]
            on_ready("\n".join([*(waiting if is_waiting else _described(service.catalog.default)), place]))
            following = asyncio.create_task(self._take_the_runs_references(service))
            await uvicorn.Server(config).serve([listener])
            following.cancel()

    async def _take_the_runs_references(self, service: RewardService) -> None:
        """The server does not wait for them, since it is of use without them, and the run may never begin."""
        run, settings, last_problem = self.options.run, self.settings, ""

        def read(run: Path) -> CaptionSet | None:
            rows = kept_references(run)
            return set_of(rows, settings.tokenizer, settings=set_tables(settings.rewards)) if rows else None

        while run and not service.catalog.default:
            try:
                if data := await asyncio.to_thread(read, run):
                    summary = await service.catalog.create(data, run.absolute().name, as_default=True)
                    say("\n".join(_described(summary)))
            except CapcriticError as error:
                if last_problem != (last_problem := str(error)):
                    say(f"Warning: there is no default reference set yet. {error}")
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)


def _opened(store: Path | str) -> SetStore:
    return DiskStore(store) if isinstance(store, Path) else RedisStore(store)


def _bound_socket(host: str, port: int) -> socket.socket:
    """Bound first, so that a port in use fails before any long work. It refuses connections until all is ready."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise SettingError(f"Cannot listen on --host {host} --port {port}: {error}") from error
    return listener


def _access(address: str, no_auth: bool) -> Access:
    access = Access(is_loopback(address), key_from("CAPCRITIC_API_KEY"), key_from("CAPCRITIC_ADMIN_KEY"))
    if not (access.on_loopback or access.api_key or no_auth):
        raise SettingError(
            f"On {address}, other machines can reach the server. Set CAPCRITIC_API_KEY, or give --no-auth to let "
            "anyone use it."
        )
    if no_auth and access.api_key:
        raise SettingError("--no-auth was given, but CAPCRITIC_API_KEY is set. Drop one of them.")
    return access


def _read_references(options: ServeOptions) -> list[Row] | None:
    if options.references is None:
        if options.split or options.images:
            raise SettingError("--split and --images are for the images of --references, which is not given.")
        return None
    told: list[str] = []
    rows = read_references(options.references, options.reading, options.split, told)
    if len(splits := sorted({row.split for row in rows if row.split})) > 1:
        told.append(f"the set has the splits {listed(splits)}. To train on it, give --split train.")
    tell(*told)
    return rows


def _unnamed_rewards(rows: list[Row] | None) -> list[str]:
    if not rows or default_reward([row.captions for row in rows]) != LONG:
        return []
    announce(LONG)
    return [LONG]


def _described(default: SetSummary | None) -> list[str]:
    if default is None:
        return ["There is no default reference set. POST one to /v1/reference-sets, or start with --references FILE."]
    summary = (
        f"Reference set {default.reference_set}: {default.images:,} images with ids such as "
        f"{default.example_ids[0]!r}, {default.references_per_image.mean:.1f} references an image, and "
        f"{default.words_per_reference.mean:.1f} words a reference by the {default.tokenizer} tokenizer."
    )
    return [summary, *(f"Warning: {warning}" for warning in default.warnings)]
