import ast
import re
import subprocess
import sys
import tomllib

import pytest
from runs import ROOT

MAY_IMPORT = {
    "common": {"common"},
    "embedder": {"embedder", "common"},
    "learner": {"learner", "embedder", "common"},
    "reward_server": {"reward_server", "embedder", "common"},
}


def imports_of(package, but=None):
    for path in (path for path in (ROOT / package).rglob("*.py") if but not in (path.name, path.parent.name)):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.split(".") for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_go_one_way(package):
    assert {".".join(parts[1:2]) for parts in imports_of(package) if parts[0] == "capcritic"} <= MAY_IMPORT[package]


def test_common_needs_no_extra_but_for_its_ray_pools():
    assert not {parts[0] for parts in imports_of("common", but="actors")} & {"torch", "ray", "transformers", "PIL"}


@pytest.mark.parametrize(
    "reward",
    [
        "hinge",
        "penalties",
        "bleu",
        "chrf",
        "cider",
        "rouge",
        "critic",
        "image_match",
        "meteor",
        "bertscore",
        "clipscore",
        "fact_check",
        "rubric",
        "caption_qa",
        "chair",
    ],
)
def test_only_the_registry_imports_a_reward(reward):
    sources = [path for folder in (*MAY_IMPORT, "services") for path in (ROOT / folder).rglob("*.py")]
    sources += (ROOT / "capcritic").glob("*.py")
    importing = re.compile(rf"\brewards(\.{reward}\b| import .*\b{reward}\b)").search
    assert [path.name for path in sources if path.parent.name != reward and importing(path.read_text())] == [
        "registry.py"
    ]


@pytest.mark.parametrize("module", ["services.train.launch", "services.serve.server", "reward_server.scorer"])
def test_ray_is_not_imported_before_its_guards_are_set(module):
    code = f"import sys, capcritic.{module}; assert 'ray' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_every_package_is_listed_for_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {
        ".".join(("capcritic", *path.parent.relative_to(ROOT).parts))
        for folder in (*MAY_IMPORT, "services")
        for path in (ROOT / folder).rglob("*.py")
    }
    assert found == set(listed) - {"capcritic"}
