"""Imports point down the package's layers, and form no cycle."""

import ast
import graphlib
from importlib.util import resolve_name
from pathlib import Path

import undivided

PACKAGE = Path(undivided.__file__).parent
# From the bottom up. A module may import from its own layer and those below.
LAYERS = [
    {"_native", "_hooks", "_shapes", "_types", "_versions"},
    {"_torch_threads"},
    {"_numpy", "_torch"},
    {"_tracer"},
    {"ops"},
    {"_libraries"},
    {"_quantized", "_rotary"},
    {"_attention", "_cached", "_experts", "_flex", "_mask", "_matmul", "_merge", "_norm", "_rowwise", "_warm_up"},
    {"_dropin"},
    {"_backend", "distributed", "flash_attn", "transformers"},
    {"_kernel", "_peers", "lab"},
    {"__init__", "__main__"},
]
FILES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (*PACKAGE.rglob("*.py"), PACKAGE / "_native.pyi")
}


def imported_by(module):
    """The package's modules that it names: in functions, for type checkers and with `import_module` too."""
    package = module if FILES[module].stem == "__init__" else module.rpartition(".")[0]
    names = set()
    for node in ast.walk(ast.parse(FILES[module].read_text(encoding="utf-8"))):
        match node:
            case ast.Import():
                names |= {alias.name for alias in node.names}
            case ast.ImportFrom():
                base = resolve_name("." * node.level + (node.module or ""), package)
                names |= {f"{base}.{x.name}" if f"{base}.{x.name}" in FILES else base for x in node.names}
            case ast.Call(args=[ast.Constant(str(name)), *_]) if ast.unparse(node.func).endswith("import_module"):
                names.add(resolve_name(name, package))
    return names & FILES.keys()


def layer_of(module):
    top = f"{module}.__init__".split(".")[1]
    (layer,) = (number for number, members in enumerate(LAYERS) if top in members)
    return layer


def test_imports_point_down():
    assert not [(module, x) for module in FILES for x in imported_by(module) if layer_of(x) > layer_of(module)]


def test_there_is_no_cycle():
    order = list(graphlib.TopologicalSorter({module: imported_by(module) for module in FILES}).static_order())
    assert order.index("undivided._native") < order.index("undivided._torch") < order.index("undivided")
