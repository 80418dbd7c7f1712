"""The commands that run a cluster. Like the other commands, each imports its heavy modules only when it runs."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from capcritic.common.actors import Role
from capcritic.common.console import say
from capcritic.common.errors import SettingError, needs_extra
from capcritic.services.cli.help_page import SectionedCommand
from capcritic.services.cluster import secret_files

app = typer.Typer()

SecretsFolder = Annotated[
    Path,
    typer.Argument(
        envvar=secret_files.SECRETS_FOLDER_VARIABLE, metavar="DIR", help="The folder of the cluster's secrets."
    ),
]


@app.command(cls=SectionedCommand, context_settings={"allow_extra_args": True})
def node(
    context: typer.Context,
    role: Annotated[Role, typer.Argument(case_sensitive=False, help="The node's job in the cluster.")],
    join: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="The address of the head node. Every role but head needs it."),
    ] = None,
    host: Annotated[
        str | None,
        typer.Option(
            help="The address at which other nodes reach this one. Default: 127.0.0.1 for a head, and otherwise "
            "the address from which this machine reaches the head."
        ),
    ] = None,
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port on which a head accepts other nodes.")] = 6380,
    dashboard_port: Annotated[int, typer.Option(min=1, max=65535, help="The port of a head's Ray dashboard.")] = 8265,
    cpus: Annotated[
        int | None,
        typer.Option(
            min=0,
            help="The number of CPUs to give the cluster. A scorer node runs one actor per CPU. "
            "Default: 0 for a head, and otherwise all.",
        ),
    ] = None,
    gpus: Annotated[
        int | None,
        typer.Option(
            min=0, help="The number of GPUs to give the cluster. Default: 0 for a head or a scorer, and otherwise all."
        ),
    ] = None,
    object_store_mib: Annotated[
        int, typer.Option(min=80, help="The size in MiB of Ray's shared memory, which holds the reference sets.")
    ] = 1536,
) -> None:
    """Run one node of a Ray cluster until it is stopped. Any flags after -- are passed to `ray start`."""
    if role == "head" and join:
        raise SettingError("A head joins nothing, since the other nodes join it. Leave out --join.")
    if role != "head" and not join:
        raise SettingError(f"The role {role} needs --join HOST:PORT, with the address of the head.")

    secret_files.load_secrets_into_environment()
    with needs_extra("train"):
        from capcritic.services.cluster import supervisor
        from capcritic.services.cluster.node import NodeOptions

    if cpus is None and role == "head":
        cpus = 0
    if gpus is None and role in ("head", "scorer"):
        gpus = 0
    options = NodeOptions(role=role, cpus=cpus, gpus=gpus, object_store_mib=object_store_mib, ray_flags=context.args)

    if join:
        supervisor.run_worker(options, join, host)
    else:
        supervisor.run_head(options, host or "127.0.0.1", port, dashboard_port)


@app.command()
def secrets(folder: SecretsFolder) -> None:
    """Generate any cluster secrets that are missing from DIR. Set CAPCRITIC_SECRETS to DIR to use them."""
    generated = secret_files.generate(folder)
    if generated:
        say(f"Generated {', '.join(generated)} in {folder}.")
    else:
        say(f"{folder} has its secrets already.")


@app.command()
def token(
    folder: SecretsFolder,
    secret: Annotated[
        Literal["ray", "api", "redis", "grafana"],
        typer.Option("--of", case_sensitive=False, help="Which secret to print."),
    ] = "ray",
) -> None:
    """Print the Ray dashboard's token, or another cluster secret."""
    print(secret_files.read(secret, folder))


@app.command()
def health(
    url: Annotated[
        str | None,
        typer.Argument(
            help="The URL to request, such as a service's /healthz. Without one, check the heartbeat file that "
            "CAPCRITIC_HEARTBEAT names."
        ),
    ] = None,
) -> None:
    """Check the health of a service, a node or a training run.

    The exit status is 0 if the service answers, or if the node or the run is connected to its cluster.
    """
    from capcritic.services.cluster.health import require_healthy_url, require_heartbeat

    if url:
        require_healthy_url(url)
    else:
        require_heartbeat()
