"""`capcritic serve`, from its arguments to a server that stops cleanly."""

import asyncio
import signal
import socket
import sys
from contextlib import closing, suppress

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from capcritic.common.console import say, tell
from capcritic.common.errors import SettingError, listed
from capcritic.common.hosts import is_loopback
from capcritic.common.readers import read_references
from capcritic.common.readers.rows import Row
from capcritic.common.tokenizer import tokenizer_named
from capcritic.reward_server.http.app import create_app
from capcritic.reward_server.http.catalog import ServiceSettings
from capcritic.reward_server.http.client import key_from
from capcritic.reward_server.http.core import RewardService
from capcritic.reward_server.http.gate import Access
from capcritic.reward_server.rewards.base import fingerprint_of
from capcritic.reward_server.rewards.default import LONG, WHY_LONG, default_reward
from capcritic.reward_server.rewards.registry import set_tables
from capcritic.reward_server.sets.caption_set import CaptionSet
from capcritic.reward_server.sets.reading import photos_if_wanted, set_of
from capcritic.reward_server.sets.store import DiskStore, RedisStore
from capcritic.reward_server.sets.summary import SetSummary
from capcritic.services.cluster.secret_files import with_redis_password
from capcritic.services.options import ServeOptions, default_store
from capcritic.services.serve.pool import plan_server, served_rewards, serving_pool

# Longer than clients keep an idle connection, so that it is they who close it, and never in mid-request.
_KEEP_ALIVE_SECONDS = 75
_HEADER_SECONDS = 20


def serve(options: ServeOptions) -> None:
    tokenizer = tokenizer_named(options.tokenizer)
    redis, folder = with_redis_password(options.redis), options.store or default_store()
    with closing(_bound_socket(options.host, options.port)) as listener:
        access = _access(listener.getsockname()[0], options.no_auth)
        store = RedisStore(redis) if redis else DiskStore(folder / "reference-sets")
        rows = _read_references(options)
        rewards = served_rewards(options.rewards or _unnamed_rewards(rows), options.overrides or ())
        needs_photos = any("photo" in reward.needs for reward in rewards.values())
        photos = photos_if_wanted(rows, options.references, options.images, needs_photos) if rows else []
        default = set_of(rows, tokenizer, photos=photos, settings=set_tables(rewards)) if rows else None
        plan = plan_server(rewards, options, redis or folder.absolute())
        fingerprints = {name: fingerprint_of(reward, plan.fingerprints) for name, reward in rewards.items()}
        with serving_pool(options, plan) as (pool, check_models):
            # uvicorn drains, then raises the signal again. This lets the pool close after that.
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            extract, by_digest = options.reading.extract, {photo.digest: photo for photo in photos}
            settings = ServiceSettings(rewards, fingerprints, tokenizer, options.max_sets, extract, by_digest)
            service = RewardService(settings, store, pool, check_models)
            with suppress(KeyboardInterrupt):
                asyncio.run(_run(service, default, listener, access, options))
    say("Stopped.")


async def _run(
    service: RewardService,
    default: CaptionSet | None,
    listener: socket.socket,
    access: Access,
    options: ServeOptions,
) -> None:
    deadline, file = options.deadline, options.references.absolute().name if options.references else None
    with closing(service.lanes):
        await service.start(default, f"{file}, {options.split}" if options.split else file)
        _describe(service.catalog.default)
        # The event loop waits this long for the GIL after each system call, while a thread is scoring.
        sys.setswitchinterval(0.0005)
        config = uvicorn.Config(
            create_app(service, access, deadline),
            http=protocol_with_header_deadline(min(deadline, _HEADER_SECONDS)),
            ws="none",
            log_level="warning",
            access_log=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=int(deadline) + 2,
        )
        listener.listen()
        host, port = listener.getsockname()[:2]
        say(f"Serving on http://{f'[{host}]' if ':' in host else host}:{port}, with its manual at /docs.")
        await uvicorn.Server(config).serve([listener])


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
    say(WHY_LONG)
    return [LONG]


def _describe(default: SetSummary | None) -> None:
    if default is None:
        say("There is no default reference set. POST one to /v1/reference-sets, or start with --references FILE.")
        return
    say(
        f"Reference set {default.reference_set}: {default.images:,} images with ids such as "
        f"{default.example_ids[0]!r}, {default.references_per_image.mean:.1f} references an image, and "
        f"{default.words_per_reference.mean:.1f} words a reference by the {default.tokenizer} tokenizer."
    )
    for warning in default.warnings:
        say(f"Warning: {warning}")


def protocol_with_header_deadline(seconds: float) -> type[H11Protocol]:
    """Closes connections that never finish their headers. It is h11's, since httptools sets no limit on their size."""

    class Connection(H11Protocol):
        _timer: asyncio.TimerHandle | None = None

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._watch()

        def data_received(self, data: bytes) -> None:
            super().data_received(data)
            self._watch()

        def connection_lost(self, exc: Exception | None) -> None:
            self._stop_timer()
            super().connection_lost(exc)

        def _watch(self) -> None:
            """The time runs from the first byte, so sending one now and then does not hold it off."""
            if self.cycle is not None and not self.cycle.response_complete:
                self._stop_timer()  # The request's own deadline takes over.
            elif self._timer is None:
                self._timer = self.loop.call_later(seconds, self.transport.abort)

        def _stop_timer(self) -> None:
            if self._timer:
                self._timer.cancel()
            self._timer = None

    return Connection
