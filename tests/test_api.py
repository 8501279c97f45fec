import ast
import subprocess
import sys
from pathlib import Path

import pytest

from grpo_jax import api


def test_type_checkers_and_dir_see_the_names_that_are_loaded():
    nodes = ast.walk(ast.parse(Path(api.__file__).read_text()))
    imports = [x for x in nodes if isinstance(x, ast.ImportFrom) and "grpo_jax" in x.module]
    declared = {alias.asname: found.module for found in imports for alias in found.names}
    assert sorted(declared) == dir(api) == api.__all__
    for name, module in declared.items():
        assert getattr(api, name) is getattr(sys.modules[module], name)
    with pytest.raises(AttributeError, match="no attribute 'trian'"):
        _ = api.trian


@pytest.mark.slow
def test_a_name_imports_only_what_it_needs():
    program = """
import sys
from grpo_jax import api

def loaded(*prefixes):
    return [name for name in sys.modules if f"{name}.".startswith(prefixes)]

dir(api)
assert loaded("grpo_jax.", "numpy.") == ["grpo_jax", "grpo_jax.api"]
api.load_run
assert not loaded("jax.")
api.MemoryClient
print(loaded("grpo_jax.training.", "grpo_jax.learning.", "grpo_jax.sampling.", "orbax."))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
