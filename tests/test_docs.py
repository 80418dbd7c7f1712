"""The examples of the README and the manual, run in order as a reader would, with a folder for each page.

Training is cut short, a tiny model stands in for SmolVLM, and port 8000 becomes a free one. Nothing is installed.
Where a guide's output is deterministic, its `text` blocks must be what its examples print.
"""

import csv
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from PIL import Image
from runs import ROOT
from tiny_chat import save_chat_model

from capcritic.common.readers.examples import read_examples

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
_GUIDES_WITH_EXACT_OUTPUT = (ROOT / "docs/guides/score-a-system.md", ROOT / "docs/guides/reward-my-own-trainer.md")
_NEEDS_MORE = (
    "# Needs Docker.",
    "# Needs a GPU.",
    "# Needs several machines.",
    "# Takes hours.",
    "# Needs your own files.",
    "# Needs a judge's server.",
)
_RUN_ELSEWHERE = "## One reference, or another language"  # By tests/services/test_other_language.py.
_SHELL = """
set -e
pip() { :; }
curl() { command curl --silent --fail-with-body "$@"; }
capcritic() {
  if [ "$1" = train ]; then
    set -- "$@" --set rl.steps=2 --set "report.rewards=[]" $BACK_END
    case "$*" in *--from*) ;; *) set -- "$@" --set xe.epochs=0.1 ;; esac
    case "$*" in *--from*|*--model*) ;; *) set -- "$@" --set encoder.model=scratch ;; esac
  fi
  command capcritic "$@"
}
"""


def blocks_of(page):
    text = re.sub(rf"(?s){_RUN_ELSEWHERE}.*?\n## ", "", page.read_text())
    found = re.findall(r"(?ms)^```(\w*)\n(.*?)^```", text)
    assert {kind for kind, _ in found} <= {"sh", "python", "toml", "text"}
    return [(kind, code) for kind, code in found if kind != "text" and not code.startswith(_NEEDS_MORE)]


def truncate_floats(text):
    """Cuts every number to six decimals, because the last digits can depend on the processor."""
    return re.sub(r"(\.\d{6})\d+", r"\1", text)


def assert_shown_output_was_printed(page_text, printed):
    """Checks that every `text` block of a page was printed. A line of three dots stands for lines left out."""
    output_blocks = re.findall(r"(?ms)^```text\n(.*?)^```", page_text)
    assert output_blocks
    for block in output_blocks:
        for excerpt in re.split(r"(?m)^\.\.\.\n", block):
            assert truncate_floats(excerpt.rstrip("\n")) in truncate_floats(printed)


@pytest.fixture(scope="module")
def readers_files(scenes, tmp_path_factory):
    folder, examples = tmp_path_factory.mktemp("reader"), read_examples(scenes)
    for name, own in (("photos", examples[:50]), ("others", examples[50:])):
        (folder / name).mkdir()
        with (folder / name / "captions.csv").open("w", newline="") as file:
            rows = [(f"{each.path.stem}.jpg", each.captions[0]) for each in own]
            csv.writer(file).writerows([("image", "caption"), *rows])
        for each in own:
            Image.open(each.path).save(folder / name / f"{each.path.stem}.jpg")
    save_chat_model(folder / "chat", "smolvlm")
    return folder


@pytest.mark.system
@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page)], ids=lambda page: page.name)
def test_the_examples_run(page, readers_files, tmp_path):
    for name in ("photos", "others"):
        (tmp_path / name).symlink_to(readers_files / name)
    subprocess.run(["cp", "-r", ROOT / "examples", tmp_path], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    shell, program = [_SHELL], []
    for kind, code in blocks_of(page):
        code = code.replace(":8000", f":{port}").replace("capcritic serve", f"capcritic serve --port {port}")
        code = code.replace("HuggingFaceTB/SmolVLM-256M-Instruct", str(readers_files / "chat"))
        if named := re.match(r"# (\w+\.(?:py|toml))\n", code):
            (tmp_path / named[1]).write_text(code)
        else:
            (shell if kind == "sh" else program).append(code)
    (tmp_path / "page.py").write_text("\n".join(program))

    environment = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    environment |= {"CAPCRITIC_STORE": str(tmp_path / "store"), "BACK_END": "--rewards inline"}
    environment["PYTHONUNBUFFERED"] = "1"  # The log then has stdout and stderr in the order that a terminal shows.
    with (tmp_path / "log").open("w") as log:
        options = {"cwd": tmp_path, "env": os.environ | environment, "stdout": log, "stderr": log}
        process = subprocess.Popen(
            ["bash", "-c", "\n".join([*shell, f"python {tmp_path}/page.py"])], start_new_session=True, **options
        )
    try:
        assert process.wait(900) == 0, (tmp_path / "log").read_text()[-4000:]
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)  # A server that the page left running.

    if page in _GUIDES_WITH_EXACT_OUTPUT:
        page_text = page.read_text().replace(":8000", f":{port}")
        assert_shown_output_was_printed(page_text, (tmp_path / "log").read_text())


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}, anchor
