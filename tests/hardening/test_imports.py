"""The import graph follows the layer order."""

import ast
from pathlib import Path

import pytest

import quantal as qt

ROOT = Path(qt.__file__).parent
TESTS = Path(__file__).parent.parent
# A package may import itself and those with a lower number. The top-level modules are layer 0, and import each other.
LAYERS = {
    "arrays": 0,
    "graph": 1,
    "backends": 2,
    "formulas": 3,
    "engine": 3,
    "dispatch": 4,
    "ops": 5,
    "model_graph": 5,
    "models": 6,
    "calibration": 7,
    "analysis": 7,
    "conversion": 8,
    "integrations": 8,
    "executor": 8,
    "cli": 9,
}
# (importer, module prefixes that it must not import)
FORBIDDEN_IMPORTS = {
    "backends/cpu": ("quantal.backends.gpu",),
    "backends/gpu": ("quantal.backends.cpu",),
    "backends/llvm": ("quantal.backends.cpu", "quantal.backends.gpu"),
    "backends/kernel_cache.py": ("quantal.backends.cpu", "quantal.backends.gpu", "quantal.backends.llvm"),
    "model_graph": tuple(f"quantal.{name}." for name, layer in LAYERS.items() if layer and name != "model_graph"),
    "models/writers": ("quantal.models.readers",),
}


def list_modules(path):
    return sorted(path.rglob("*.py")) if path.is_dir() else [path]


def list_imports(path):
    """The dotted name of each module or symbol that a file imports, at any depth."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


@pytest.mark.parametrize(
    "component", sorted(set(ROOT.glob("[a-z]*")) - {ROOT / "py.typed"}), ids=lambda component: component.name
)
def test_modules_import_only_lower_layers(component):
    layer = LAYERS[component.name] if component.is_dir() else 0
    for path in list_modules(component):
        for top, *rest in (name.split(".") for name in list_imports(path)):
            # The package itself imports the operators.
            package = rest[0] if rest and (rest[0] in LAYERS or (ROOT / f"{rest[0]}.py").exists()) else "ops"
            if top == "quantal" and package != component.name:
                assert LAYERS.get(package, 0) < max(layer, 1), f"{path.relative_to(ROOT)} imports {package}"


@pytest.mark.parametrize("component", FORBIDDEN_IMPORTS)
def test_forbidden_imports_are_absent(component):
    for path in list_modules(ROOT / component):
        assert [name for name in list_imports(path) if name.startswith(FORBIDDEN_IMPORTS[component])] == [], path


def test_tests_import_no_benchmark():
    benchmarks = {path.stem for path in (TESTS.parent / "benchmarks").glob("*.py")}
    for path in list_modules(TESTS):
        assert benchmarks.isdisjoint(name.partition(".")[0] for name in list_imports(path)), path


def test_every_public_name_exists():
    assert [name for name in qt.__all__ if not hasattr(qt, name)] == []
