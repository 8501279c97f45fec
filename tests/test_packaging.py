import ast
import importlib.metadata
import re
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def canonical(name):
    return re.sub(r"[-_.]+", "-", name).lower()


def imported_packages():
    for folder in ("grpo_jax", "experiments", "configs"):
        for file in (ROOT / folder).rglob("*.py"):
            for node in ast.walk(ast.parse(file.read_text())):
                if isinstance(node, ast.Import):
                    yield from (alias.name.partition(".")[0] for alias in node.names)
                elif isinstance(node, ast.ImportFrom) and not node.level:
                    yield node.module.partition(".")[0]


def test_every_package_that_is_imported_is_declared():
    setup = ast.parse((ROOT / "setup.py").read_text())
    lists = {node.arg: node.value for node in ast.walk(setup) if isinstance(node, ast.keyword)}
    lists |= {node.targets[0].id: node.value for node in setup.body if isinstance(node, ast.Assign)}
    # Only a PostgreSQL store and the frameworks' examples import these two extras.
    names = ("install_requires", "POSTGRES", "EXAMPLES")
    required = [line for name in names for line in ast.literal_eval(lists[name])]
    declared = {canonical(re.match(r"[\w.-]+", line)[0]) for line in required}
    providers = importlib.metadata.packages_distributions()
    undeclared = {
        package
        for package in set(imported_packages()) - sys.stdlib_module_names - {"grpo_jax"}
        if declared.isdisjoint(map(canonical, providers.get(package, [package])))
    }
    assert not undeclared
