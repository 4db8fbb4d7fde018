"""What a function uses of the user's code, beyond the functions and constants of its own module.

Lists, dicts and other objects are hashed by the statements that define them, since their values may be
caches or counters that differ in every run.
"""

import ast
import importlib.util
import inspect
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache

_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib"))


def definitions(module_name: str, names: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Module and text of each statement that defines these names, or what those use in turn."""
    statements_of = cache(_statements)
    pending, seen = [(module_name, set(names))], set[tuple[str, str]]()
    while pending:
        module_name, wanted = pending.pop()
        wanted = {name for name in wanted if (module_name, name) not in seen}
        seen.update((module_name, name) for name in wanted)
        for statement in statements_of(module_name) if wanted else ():
            if isinstance(statement, ast.Import | ast.ImportFrom):
                pending += _imported(sys.modules[module_name].__package__, statement, wanted)
            elif not wanted.isdisjoint(_defined_by(statement)):
                yield module_name, ast.unparse(statement)
                pending.append((module_name, _names_in(statement)))


def _imported(
    package: str | None, statement: ast.Import | ast.ImportFrom, wanted: set[str]
) -> Iterator[tuple[str, set[str]]]:
    """The modules that the wanted names come from, each with its names. For a module, that is all."""
    origin = ""
    if isinstance(statement, ast.ImportFrom):
        origin = importlib.util.resolve_name("." * statement.level + (statement.module or ""), package)
    for alias in statement.names:
        if alias.name == "*":
            yield origin, wanted
        elif (alias.asname or alias.name.partition(".")[0]) in wanted:
            name = f"{origin}.{alias.name}" if origin else alias.name
            yield (name, set(dir(sys.modules[name]))) if name in sys.modules else (origin, {alias.name})


def user_file(module_name: str) -> str | None:
    """None for an installed package, whose upgrade should not keep a job from resuming."""
    file = getattr(sys.modules.get(module_name), "__file__", None) or ""
    is_installed = file.startswith(_LIBRARIES) or "site-packages" in file or "dist-packages" in file
    return file if file and not is_installed and module_name.partition(".")[0] != "omni_batch" else None


def _statements(module_name: str) -> list[ast.stmt]:
    if user_file(module_name):
        with suppress(OSError, TypeError, SyntaxError):
            return ast.parse(inspect.getsource(sys.modules[module_name])).body
    return []


def _defined_by(statement: ast.stmt) -> set[str]:
    match statement:
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
            return {name}
        case ast.Assign(targets=targets):
            return set().union(*map(_names_in, targets))
        case ast.AnnAssign(target=target) | ast.AugAssign(target=target):
            return _names_in(target)
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=ast.Name(id=name), attr=method))):
            return {name} if method in ("add", "append", "extend", "update") else set()
    return set()


def _names_in(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
