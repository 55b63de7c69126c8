"""The manual's code runs, and the layers hold."""

import ast
import re
import shlex

import pytest
from support import ROOT

import counterpoise as cp
from counterpoise.cli import main
from counterpoise.command import schema, study

PAGES = [
    page
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")))
    if re.search("```(python|sh|toml)", page.read_text())
]
LAYERS = [
    "errors",
    "notes",
    "entry",
    "result",
    "style",
    "simulation",
    "reading",
    "data",
    "formula",
    "engine",
    "records",
    "models",
    "explain",
    "protocol",
    "weighting",
    "diagnostics",
    "inference",
    "estimators",
    "effects",
    "selection",
    "reporting",
    "command",
    "cli",
    "__main__",
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_manual(page, tmp_path, monkeypatch, capsys):
    """A `text` block shows part of what the block before it prints."""
    monkeypatch.chdir(tmp_path)
    names, printed = {}, ""
    for language, block in re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.DOTALL):
        if language == "python":
            exec(block, names)
        elif language == "sh":
            for line in re.findall("^counterpoise (.*)", block, re.MULTILINE):
                assert main(shlex.split(line)) == 0
        elif language == "toml":
            cp.simulate(1000, censoring=True).write_csv("visits.csv")
            (tmp_path / "study.toml").write_text(block)
            assert main(["run", "study.toml"]) == 0
        else:
            assert " ".join(block.split()) in printed
        printed = " ".join(capsys.readouterr().out.split())


def test_the_reference_is_complete():
    api, command = ((ROOT / f"docs/reference/{name}.md").read_text() for name in ("api", "command"))
    for name in (name for name in cp.__all__ if name.islower()):
        assert f"::: counterpoise.{name}\n" in api
        assert ">>>" in getattr(cp, name).__doc__
    for name, field in schema.Study.model_fields.items():
        keys = [key for section in study.sections_in(field.annotation) for key in section.model_fields]
        assert name in command
        assert all(f"`{key}`" in command for key in keys)


def test_imports_run_one_way():
    package = ROOT / "src/counterpoise"
    for path in (path for path in package.rglob("*.py") if path.name != "__init__.py"):
        own = LAYERS.index(path.relative_to(package).parts[0].removesuffix(".py"))
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("counterpoise."):
                assert LAYERS.index(node.module.split(".")[1]) <= own, f"{path} imports {node.module}"
