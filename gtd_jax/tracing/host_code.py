"""Describes Python functions that JAX calls without tracing them, such as host callbacks."""

import copyreg
import functools
import hashlib
import site
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from pathlib import Path

import jax
import numpy as np

from gtd_jax.tracing.dtypes import is_key

_LIBRARY_FOLDERS = [
    *map(Path, [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]),
    Path(__file__).parents[1],
]


def is_library_file(name: str) -> bool:
    """Whether a source file is Python's, this library's or an installed package's."""
    return name.startswith("<frozen") or any(map(Path(name).is_relative_to, _LIBRARY_FOLDERS))


def describe(function: object) -> Iterator[str]:
    """Its bytecode, and all that it reaches through closures, defaults, globals and attributes.

    A library's globals are left out, since they hold caches that change as it runs.
    """
    seen: dict[int, tuple[int, object]] = {}  # keeps each object, so that no id is used twice

    def walk(value: object) -> Iterator[str]:
        if value is None or isinstance(value, int | float | complex | str | bytes):
            yield repr(value)
        elif isinstance(value, jax.core.Tracer):
            yield str(value.aval)
        elif isinstance(value, np.ndarray | np.generic | jax.Array) and value.dtype != object:
            array = np.asarray(jax.random.key_data(value) if is_key(value) else value)
            yield f"{array.dtype}{array.shape} {hashlib.sha256(array.tobytes()).hexdigest()}"
        elif isinstance(value, set | frozenset):  # their order differs between processes
            yield from sorted(" ".join(describe(member)) for member in value)
        elif id(value) in seen:
            yield f"object {seen[id(value)][0]}"
        else:
            if not isinstance(value, tuple):  # Python may or may not share equal ones
                seen[id(value)] = len(seen), value
            parts = _parts(value)
            yield f"{type(value).__name__} of {len(parts)}"
            for part in parts:
                yield from walk(part)

    return walk(function)


def _parts(value: object) -> list[object]:
    """What decides how an object behaves."""
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, dict | types.MappingProxyType):
        return list(value.items())
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, types.FunctionType):
        return _function_parts(value)
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, types.ModuleType):
        return [value.__name__]
    if isinstance(value, type):
        return _class_parts(value)
    if isinstance(value, property | functools.cached_property):
        return [value.fget if isinstance(value, property) else value.func]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if hasattr(value, "__wrapped__") and _is_library_class(type(value)):  # jitted, cached or static
        return [value.__wrapped__]
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        state = reducer(value) if reducer else value.__reduce_ex__(4)  # what a copy is made of
    except Exception:  # a lock or an open file refuses in its own way
        return [type(value), getattr(value, "__name__", None), getattr(value, "__dict__", None)]
    if isinstance(state, str):
        return [state]
    return [list(part) if isinstance(part, Iterator) else part for part in state]


def _function_parts(function: types.FunctionType) -> list[object]:
    code, held = function.__code__, []
    for cell in function.__closure__ or ():
        try:
            held.append(cell.cell_contents)
        except ValueError:  # not yet assigned
            held.append(None)
    held += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    if is_library_file(code.co_filename):
        return [function.__module__, function.__qualname__, *held]
    names = list(_names(code))
    held += [*_looked_up(function.__globals__, names), *vars(function).values()]
    for value in held:  # grows, so that `package.module.constant` is reached
        if isinstance(value, types.ModuleType) and not _is_library(value):
            found = _looked_up(vars(value), names)
            held += [new for new in found if not any(new is old for old in held)]
    return [code, *held]


def _class_parts(cls: type) -> list[object]:
    if _is_library_class(cls):
        return [cls.__module__, cls.__qualname__]
    # Python's own entries hold source positions and caches, but for special methods.
    members = [(k, v) for k, v in vars(cls).items() if not k.startswith("__") or callable(v)]
    return [*cls.__bases__, *members]


def _is_library_class(cls: type) -> bool:
    if cls.__module__ != "builtins" and cls.__module__ in sys.modules:
        return _is_library(sys.modules[cls.__module__])
    # It is compiled, or else `exec` made it.
    return not any(isinstance(member, types.FunctionType) for member in vars(cls).values())


def _is_library(module: types.ModuleType | None) -> bool:
    if file := getattr(module, "__file__", None):
        return is_library_file(file)
    return getattr(module, "__name__", "") in sys.builtin_module_names


def _names(code: types.CodeType) -> Iterator[str]:
    """The globals and attributes that it names, also in the functions that it defines."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _looked_up(scope: Mapping[str, object], names: list[str]) -> list[object]:
    return [scope[name] for name in dict.fromkeys(names) if name in scope]
