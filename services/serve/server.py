"""Runs `capcritic serve`: checks the options, loads the references, and runs the server until it is stopped."""

import asyncio
import gc
import signal
import socket
import sys
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

import uvicorn
import uvloop

from capcritic.common.console import say, say_with_warnings
from capcritic.common.errors import CapcriticError, SettingError, format_name_list
from capcritic.common.hosts import is_loopback
from capcritic.common.readers import read_references
from capcritic.common.readers.rows import Row
from capcritic.common.tokenizer import parse_tokenizer_name
from capcritic.embedder.serving.models import ServerPlan
from capcritic.reward_server.http.access import Access
from capcritic.reward_server.http.app import create_app
from capcritic.reward_server.http.catalog import ServiceSettings
from capcritic.reward_server.http.client import read_api_key
from capcritic.reward_server.http.limits import HEADER_TIMEOUT_SECONDS
from capcritic.reward_server.http.reward_service import RewardService
from capcritic.reward_server.rewards import calls
from capcritic.reward_server.rewards.base import Reward, needed_columns
from capcritic.reward_server.rewards.default import DEFAULT_FOR_LONG_REFERENCES, announce_default_reward, default_reward
from capcritic.reward_server.rewards.language_check import require_supported_language
from capcritic.reward_server.rewards.registry import per_set_settings
from capcritic.reward_server.sets.caption_set import CaptionSet
from capcritic.reward_server.sets.reading import build_caption_set, photos_if_wanted, with_kept_columns
from capcritic.reward_server.sets.store import DiskStore, RedisStore, SetStore
from capcritic.reward_server.sets.summary import SetSummary
from capcritic.services.cluster.secret_files import with_redis_password
from capcritic.services.options import ServeOptions, default_store
from capcritic.services.serve.connection import protocol_with_header_timeout
from capcritic.services.serve.pool import load_served_rewards, plan_model_server, run_scoring_backend
from capcritic.services.serve.workers import OnReady, run_workers
from capcritic.services.train.run_references import read_run_references

# This is longer than clients keep an idle connection. So the client is the side that closes the connection, which then
# never happens in the middle of a request.
KEEP_ALIVE_SECONDS = 75
# While a thread is scoring, the event loop waits this long for the GIL after each system call. The default is 5 ms.
GIL_SWITCH_SECONDS = 0.0005
# How often to check whether the run of `--run` has written its references.
RUN_POLL_SECONDS = 1


def serve(options: ServeOptions) -> None:
    """Runs the reward service until it gets SIGINT or SIGTERM."""
    if options.ray and options.workers > 1:
        raise SettingError("--workers is for a server without --ray. To scale on Ray, raise --reward-actors.")
    tokenizer = parse_tokenizer_name(options.tokenizer)
    redis_url = with_redis_password(options.redis)
    store_folder = options.store or default_store()

    # The port, the keys and the store are checked first, so that a mistake in them fails before any long work.
    with closing(_bind_socket(options.host, options.port)) as listener:
        bound_address = listener.getsockname()[0]
        access = _check_access(bound_address, options.no_auth)
        store_location = redis_url or store_folder / "reference-sets"
        store = _open_store(store_location)

        # The operator's rewards say which columns to read, and the references say which reward is the default.
        named_rewards = load_served_rewards(options.rewards, options.overrides or ()) if options.rewards else {}
        rows = _read_references(options, needed_columns(named_rewards.values()))
        references = [row.captions for row in rows or ()]
        rewards = named_rewards or _load_default_rewards(options, references)
        require_supported_language(rewards.values(), references)
        photos = []
        default_set = None
        if rows:
            needs_photos = any("photo" in reward.needs for reward in rewards.values())
            photos = photos_if_wanted(rows, options.references, options.images, needs_photos)
            default_set = build_caption_set(rows, tokenizer, photos=photos, settings=per_set_settings(rewards))

        plan = plan_model_server(rewards, options, redis_url or store_folder.absolute())
        fingerprints = {name: calls.fingerprint(reward, plan.fingerprints) for name, reward in rewards.items()}
        photos_by_digest = {photo.digest: photo for photo in photos}
        settings = ServiceSettings(
            rewards, fingerprints, tokenizer, options.max_sets, options.reading.extract, photos_by_digest
        )
        server = _Server(
            options=options,
            settings=settings,
            access=access,
            plan=plan,
            default_set=default_set,
            store_location=store_location,
        )

        with suppress(KeyboardInterrupt):
            if options.workers == 1:
                server.run(listener, on_ready=say, store=store)
            else:
                _treat_sigterm_as_interrupt()
                run_workers(server.run, listener, options.workers)
    say("Stopped.")


@dataclass(frozen=True)
class _Server:
    """Everything that one server process needs.

    It is pickled for each worker, so a replacement that starts later has the same references, code and models.
    """

    options: ServeOptions
    settings: ServiceSettings
    access: Access
    plan: ServerPlan
    default_set: CaptionSet | None
    store_location: Path | str = field(repr=False)
    """A folder, or a Redis URL. It is left out of the repr, because the URL may hold a password."""

    def run(self, listener: socket.socket, on_ready: OnReady, store: SetStore | None = None) -> None:
        """Answers requests until the process is told to stop. Without `store`, it opens the store itself."""
        with run_scoring_backend(self.options, self.plan) as (pool, check_models):
            # On SIGTERM, uvicorn finishes the requests in flight and raises the signal again. As an exception,
            # that signal lets the pool close.
            _treat_sigterm_as_interrupt()
            service = RewardService(self.settings, store or _open_store(self.store_location), pool, check_models)
            uvloop.run(self._serve_http(service, listener, on_ready))

    async def _serve_http(self, service: RewardService, listener: socket.socket, on_ready: OnReady) -> None:
        with closing(service.queues):
            await service.start(self.default_set, self._default_set_label())
            sys.setswitchinterval(GIL_SWITCH_SECONDS)
            config = self._uvicorn_config(service)
            # Otherwise a garbage collection would walk every reference and module, and stall all requests meanwhile.
            gc.freeze()

            listener.listen()
            on_ready(self._ready_message(service, listener))
            run_watcher = asyncio.create_task(self._wait_for_run_references(service))
            await uvicorn.Server(config).serve([listener])
            run_watcher.cancel()

    def _default_set_label(self) -> str | None:
        if self.options.references is None:
            return None
        file_name = self.options.references.absolute().name
        return f"{file_name}, {self.options.split}" if self.options.split else file_name

    def _uvicorn_config(self, service: RewardService) -> uvicorn.Config:
        deadline = self.options.deadline
        return uvicorn.Config(
            create_app(service, self.access, deadline),
            http=protocol_with_header_timeout(min(deadline, HEADER_TIMEOUT_SECONDS)),
            ws="none",
            proxy_headers=False,
            log_level="warning",
            access_log=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=int(deadline) + 2,
        )

    def _ready_message(self, service: RewardService, listener: socket.socket) -> str:
        if self.options.run and not self.default_set:
            about_default_set = f"The default reference set will be the training captions of {self.options.run}."
        else:
            about_default_set = _describe_default_set(service.catalog.default)

        host, port = listener.getsockname()[:2]
        if ":" in host:
            host = f"[{host}]"  # A URL puts an IPv6 address in brackets.
        return f"{about_default_set}\nServing on http://{host}:{port}. The API is documented at /docs."

    async def _wait_for_run_references(self, service: RewardService) -> None:
        """Makes the training captions of `--run` the default set, once that run has written them.

        This runs beside the server, because the server is useful without them, and the run may never begin.
        """
        run = self.options.run
        if run is None:
            return

        last_problem = ""
        while not service.catalog.default:
            try:
                caption_set = await asyncio.to_thread(self._read_run_references, run)
                if caption_set:
                    summary = await service.catalog.create(caption_set, run.absolute().name, as_default=True)
                    say(_describe_default_set(summary))
            except CapcriticError as error:
                if str(error) != last_problem:
                    last_problem = str(error)
                    say(f"Warning: there is no default reference set yet. {error}")
            await asyncio.sleep(RUN_POLL_SECONDS)

    def _read_run_references(self, run: Path) -> CaptionSet | None:
        rows = read_run_references(run)
        if not rows:
            return None
        return build_caption_set(rows, self.settings.tokenizer, settings=per_set_settings(self.settings.rewards))


def _treat_sigterm_as_interrupt() -> None:
    """Makes SIGTERM raise `KeyboardInterrupt`, as Ctrl-C does, so that clean-up code runs."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def _open_store(location: Path | str) -> SetStore:
    return DiskStore(location) if isinstance(location, Path) else RedisStore(location)


def _bind_socket(host: str, port: int) -> socket.socket:
    """Returns a socket that is bound but not yet listening, so that it refuses connections until all is ready."""
    try:
        family, socket_type, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, socket_type, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise SettingError(f"Cannot listen on --host {host} --port {port}: {error}") from error
    return listener


def _check_access(address: str, no_auth: bool) -> Access:
    """Returns who may use the server. Raises `SettingError` if it would be open to other machines by accident."""
    access = Access(is_loopback(address), read_api_key("CAPCRITIC_API_KEY"), read_api_key("CAPCRITIC_ADMIN_KEY"))
    if not (access.on_loopback or access.api_key or no_auth):
        raise SettingError(
            f"On {address}, other machines can reach the server. Set CAPCRITIC_API_KEY, or give --no-auth to let "
            "anyone use it."
        )
    if no_auth and access.api_key:
        raise SettingError("--no-auth was given, but CAPCRITIC_API_KEY is set. Drop one of them.")
    return access


def _read_references(options: ServeOptions, columns: list[str]) -> list[Row] | None:
    """Returns the rows of `--references`, or None if that flag is not given."""
    if options.references is None:
        if options.split or options.images:
            raise SettingError("--split and --images are for the images of --references, which is not given.")
        return None

    # The reader adds a line about what it read, and then any warnings.
    messages: list[str] = []
    reading = with_kept_columns(options.reading, columns, are_required=False)
    rows = read_references(options.references, reading, options.split, messages)
    splits = sorted({row.split for row in rows if row.split})
    if len(splits) > 1:
        messages.append(f"the set has the splits {format_name_list(splits)}. To train on it, give --split train.")
    say_with_warnings(*messages)
    return rows


def _load_default_rewards(options: ServeOptions, references: list[list[str]]) -> dict[str, Reward]:
    """Returns the rewards to serve when `--rewards` names none."""
    names = []
    if references and default_reward(references) == DEFAULT_FOR_LONG_REFERENCES:
        # The default reward for long references is not among the rewards that are always served.
        announce_default_reward(DEFAULT_FOR_LONG_REFERENCES)
        names = [DEFAULT_FOR_LONG_REFERENCES]
    return load_served_rewards(names, options.overrides or ())


def _describe_default_set(summary: SetSummary | None) -> str:
    if summary is None:
        return "There is no default reference set. POST one to /v1/reference-sets, or start with --references FILE."

    description = (
        f"Reference set {summary.reference_set}: {summary.images:,} images with ids such as "
        f"{summary.example_ids[0]!r}, {summary.references_per_image.mean:.1f} references an image, and "
        f"{summary.words_per_reference.mean:.1f} words a reference by the {summary.tokenizer} tokenizer."
    )
    warnings = [f"Warning: {warning}" for warning in summary.warnings]
    return "\n".join([description, *warnings])
