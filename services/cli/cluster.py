"""The commands that run a cluster. Like the others, each imports its work when it runs."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from capcritic.common.actors import Role
from capcritic.common.console import say
from capcritic.common.errors import SettingError, needs_extra
from capcritic.services.cluster import secret_files

app = typer.Typer()
_PANEL = "Cluster"
SecretsFolder = Annotated[Path, typer.Argument(envvar=secret_files.VARIABLE, metavar="DIR")]


@app.command(rich_help_panel=_PANEL, context_settings={"allow_extra_args": True})
def node(
    context: typer.Context,
    role: Annotated[Role, typer.Argument(case_sensitive=False, help="What the node is for.")],
    join: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="The head, for every other role.")] = None,
    host: Annotated[
        str | None,
        typer.Option(help="Where other nodes reach this one. Default: loopback, or the way to the head."),
    ] = None,
    port: Annotated[int, typer.Option(min=1, max=65535, help="The head's.")] = 6380,
    dashboard_port: Annotated[int, typer.Option(min=1, max=65535, help="The head's.")] = 8265,
    cpus: Annotated[
        int | None, typer.Option(min=0, help="A scorer node runs one actor for each. Default: all; a head, none.")
    ] = None,
    gpus: Annotated[int | None, typer.Option(min=0, help="Default: all; a head or a scorer node, none.")] = None,
    object_store_mib: Annotated[int, typer.Option(min=80, help="Shared memory, for reference sets.")] = 1536,
) -> None:
    """Run one node of a Ray cluster, until it is stopped. Flags after -- go to `ray start`."""
    if (role == "head") == bool(join):
        raise SettingError("A head joins nothing, and any other node needs --join HOST:PORT.")
    secret_files.use_secrets()
    with needs_extra("train"):
        from capcritic.services.cluster import supervisor
        from capcritic.services.cluster.node import NodeOptions

    cpus = 0 if cpus is None and role == "head" else cpus
    gpus = 0 if gpus is None and role in ("head", "scorer") else gpus
    options = NodeOptions(role, cpus, gpus, object_store_mib, context.args)
    if join:
        supervisor.run_worker(options, join, host)
    else:
        supervisor.run_head(options, host or "127.0.0.1", port, dashboard_port)


@app.command(rich_help_panel=_PANEL)
def secrets(folder: SecretsFolder) -> None:
    """Generate the secrets that DIR lacks. Commands use them where CAPCRITIC_SECRETS names DIR."""
    made = secret_files.generate(folder)
    say(f"Generated {', '.join(made)} in {folder}." if made else f"{folder} has its secrets already.")


@app.command(rich_help_panel=_PANEL)
def token(
    folder: SecretsFolder,
    of: Annotated[Literal["ray", "api", "redis", "grafana"], typer.Option(case_sensitive=False)] = "ray",
) -> None:
    """Print the Ray dashboard's token, or another secret."""
    print(secret_files.read(of, folder))


@app.command(rich_help_panel=_PANEL)
def health(
    url: Annotated[str | None, typer.Argument(help="Left out: the command that has this CAPCRITIC_HEARTBEAT.")] = None,
) -> None:
    """Exit with 0 if a service answers, or if a node or a run is in its cluster."""
    from capcritic.services.cluster.health import require_answer, require_heartbeat

    if url:
        require_answer(url)
    else:
        require_heartbeat()
