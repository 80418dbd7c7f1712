"""The package as users get it, away from the checkout. Its dependencies are borrowed from this environment."""

import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest
from packaging.requirements import Requirement
from runs import ROOT, invoke, record, train_arguments

PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]
SOURCES = ["capcritic", "common", "embedder", "learner", "reward_server", "services"]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def source_tree(folder, links):
    """Without `links`, each is a file that names its target, as git writes it where there are no symlinks."""
    for name in SOURCES:
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    for name in () if links else SOURCES[1:]:
        (folder / "capcritic" / name).unlink()
        (folder / "capcritic" / name).write_text(f"../{name}")
    return folder


@pytest.mark.system
@pytest.mark.parametrize(
    ("origin", "links", "rewards"),
    [
        ("git", True, "inline"),
        ("editable", False, "inline"),
        pytest.param("git", False, "inline", marks=pytest.mark.slow),
        *(
            pytest.param(origin, links, "ray", marks=pytest.mark.slow)
            for origin in ("wheel", "editable")
            for links in (True, False)
        ),
    ],
)
def test_an_installed_capcritic_trains_beside_the_users_own_modules(scenes, tmp_path, origin, links, rewards):
    source, environment, work = source_tree(tmp_path / "source", links), tmp_path / "venv", tmp_path / "work"
    if origin == "wheel":
        run(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, source)
        requirement = [*tmp_path.glob("*.whl")]
    elif origin == "editable":
        requirement = ["--editable", source]
    else:
        author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
        for arguments in (["init"], ["add", "."], [*author, "commit", "-m", "source"]):
            run("git", *arguments, cwd=source)
        requirement = [f"git+{source.as_uri()}"]

    venv.create(environment, symlinks=True)
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python, capcritic = environment / "bin" / "python", environment / "bin" / "capcritic"
    run(python, *PIP[1:], "install", *OFFLINE, "--ignore-installed", *requirement)
    if origin != "editable":
        shutil.rmtree(source)

    work.mkdir()
    for name in SOURCES[1:]:
        (work / f"{name}.py").write_text("raise SystemExit('a module of the user was imported')")
    assert run(python, "-c", "import capcritic.common as c; print(c.__file__)", cwd=work).startswith(
        str(source if origin == "editable" else packages)
    )
    arguments = train_arguments(scenes, "run", "xe.epochs=0.2", "rl.steps=2", rewards=rewards, recipe="sample")
    assert "test RL" in run(capcritic, *arguments, cwd=work)
    assert record(work / "run")["stages"]["rl"]["steps"] == 2


@pytest.mark.parametrize("missing", ["torch", "ray"])
def test_a_missing_extra_gives_the_line_that_installs_it(tmp_path, missing):
    program = f"import sys; sys.modules['{missing}'] = None; from capcritic.services.cli.main import main; main()"
    done = subprocess.run([sys.executable, "-c", program, "train", "--out", tmp_path], capture_output=True, text=True)
    assert done.returncode == 1
    command = shlex.split(done.stderr.partition("Run: ")[2])
    assert command[:2] == ["pip", "install"] and missing in [Requirement(each).name for each in command[2:]]


@pytest.mark.system
def test_the_rewards_with_models_need_no_ray_and_name_their_extra(judges):
    def outcome(hidden, call):
        program = f"import sys, capcritic; sys.modules.update(dict.fromkeys({hidden})); print({call})"
        return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)

    scorer = f"capcritic.Scorer(rewards={[*judges]}, **{judges})"
    call = f"{scorer}.score(['a dog'], references=[['a dog']], images=[b'P6 1 1 255 abc'])[0] > 3 / 2"
    assert outcome(("ray", "psutil", "h5py", "tensorboard", "fastapi", "pyarrow"), call).stdout == "True\n"
    refusal = outcome(("torch",), "capcritic.Scorer({1: 'on the left ' * 20, 2: 'on the right ' * 20})").stderr
    assert "'models' extra" in refusal and '"transformers' in refusal and "ray" not in refusal.partition("Run: ")[2]


def test_the_client_and_the_adapters_need_no_extra_and_the_server_no_torch():
    def without(*modules):
        return f"import sys; sys.modules.update(dict.fromkeys({(*modules, 'torch', 'ray', 'psutil', 'PIL')}))\n"

    local = (
        "import capcritic.client, capcritic.adapters as a; print(a.TrlReward({1: 'a', 2: 'b'})(['b'], image_id=[2]))"
    )
    assert run(sys.executable, "-c", without("fastapi", "starlette", "redis", "filelock") + local) == "[5.0]\n"
    run(sys.executable, "-c", without() + "import capcritic.services.serve.server")


@pytest.mark.parametrize("command", ["evaluate", "compare", "train", "serve"])
def test_help_shows_every_option_in_full_on_a_narrow_terminal(command, monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "80")
    invoke(command, "--help")
    shown = capsys.readouterr().out
    assert "--reference-separator" in shown
    assert "Reading captions:" in shown
    assert "<bool>" not in shown
