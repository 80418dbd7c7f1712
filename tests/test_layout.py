import ast
import tomllib

import pytest
from runs import ROOT

MAY_IMPORT = {
    "common": {"common"},
    "embedder": {"embedder", "common"},
    "learner": {"learner", "embedder", "common"},
    "reward_server": {"reward_server", "embedder", "common"},
}


def imports_of(package):
    for path in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.split(".") for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                yield node.module.split(".")


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_go_one_way(package):
    assert {".".join(parts[1:2]) for parts in imports_of(package) if parts[0] == "capcritic"} <= MAY_IMPORT[package]


def test_common_needs_no_extra():
    assert not {parts[0] for parts in imports_of("common")} & {"torch", "ray", "transformers", "PIL"}


def test_every_package_is_listed_for_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {
        ".".join(("capcritic", *path.parent.relative_to(ROOT).parts))
        for folder in (*MAY_IMPORT, "services")
        for path in (ROOT / folder).rglob("*.py")
    }
    assert found - {"capcritic.services.public"} == set(listed) - {"capcritic"}
