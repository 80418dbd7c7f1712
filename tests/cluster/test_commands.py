import os
import socket
import time

import pytest
from runs import invoke, train

from capcritic.common.errors import CapcriticError, RewardError, SettingError
from capcritic.services.cluster import secret_files


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch, tmp_path):
    kept = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    monkeypatch.setattr(os, "environ", kept | {"HOME": str(tmp_path)})
    monkeypatch.setattr("signal.signal", lambda *_: None)


def test_secrets_are_random_private_and_kept(tmp_path, capsys):
    for folder in ("a", "b", "a"):
        invoke("secrets", tmp_path / folder)
        invoke("token", tmp_path / folder)
    first, other, again = capsys.readouterr().out.split()
    assert first == again != other and len(first) == 64
    assert len({secret_files.read(name, tmp_path / "a") for name in secret_files.FILE_NAMES}) == 4
    assert not any(path.stat().st_mode & 0o007 for path in (tmp_path / "a", *(tmp_path / "a").iterdir()))
    with pytest.raises(SettingError, match=r"Cannot read .*ray-token"):
        invoke("token", tmp_path)


def test_a_redis_url_gets_the_generated_password_unless_it_has_one(tmp_path):
    os.environ["CAPCRITIC_SECRETS"] = str(tmp_path)
    (tmp_path / "redis-password").write_text("\ufeffa/b@\r\n")
    assert secret_files.with_redis_password("redis://host:1/0") == "redis://:a%2Fb%40@host:1/0"
    assert secret_files.with_redis_password("redis://:own@host") == "redis://:own@host"


def test_a_heartbeat_must_be_fresh(tmp_path):
    os.environ["CAPCRITIC_HEARTBEAT"] = str(path := tmp_path / "beat")
    path.touch()
    invoke("health")
    os.utime(path, (0, time.time() - 60))
    with pytest.raises(CapcriticError, match="No command has been in a cluster"):
        invoke("health")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["scorer"], "needs --join"),
        (["head", "--join", "a:1"], "joins nothing"),
        (["scorer", "--join", "http://a:1"], "HOST:PORT"),
        (["head", "--host", "0.0.0.0"], "one address"),
        (["head", "--port", "FREE", "--dashboard-port", "FREE"], "needs a token"),
        (["head", "--port", "TAKEN"], "Cannot listen on"),
        (["scorer", "--join", "127.0.0.1:FREE"], "Cannot reach the Ray cluster"),
    ],
)
def test_a_node_that_cannot_start_says_why(arguments, message):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        with socket.create_server(("127.0.0.1", 0)) as free:
            ports = {"TAKEN": taken.getsockname()[1], "FREE": free.getsockname()[1]}
        for name, port in ports.items():
            arguments = [each.replace(name, str(port)) for each in arguments]
        with pytest.raises((SettingError, RewardError), match=message):
            invoke("node", *arguments)


def test_learners_need_a_share_of_each_batch(scenes, tmp_path):
    with pytest.raises(SettingError, match=r"rl\.batch_size must be 8 or more"):
        train(scenes, tmp_path / "run", "--learners=4", "rl.micro_batches=2")
