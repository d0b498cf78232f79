"""A hash of what a user's function does, which stays the same across processes, lines and files."""

import dis
import hashlib
import re
import sys
import sysconfig
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from enum import Enum
from functools import partial
from importlib.util import find_spec
from inspect import isfunction
from pathlib import Path, PurePath
from string import Template
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

INSTALLED = [Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib", "platlib")]
OF_A_CLASS = {"__module__", "__qualname__", "__doc__", "__dict__", "__weakref__", "__firstlineno__", "_abc_impl"}
"""What Python puts into a class, and which only says where it stands."""


def code_hash(*functions: Any) -> str:
    """Covers their code, defaults and closures, and the globals and helpers that they use, as these are now.

    Installed packages count by name only, but for the one that defines the functions.
    """
    own = {_package(getattr(getattr(each, "func", each), "__module__", None)) for each in functions}
    return _Describer(own).describe(functions)[:16]


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


def _is_installed(file: Path) -> bool:
    return any(file.is_relative_to(folder) for folder in INSTALLED)


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _written(steps: list[dis.Instruction]) -> set[str]:
    """What a function changes as it runs is a log or a cache, not a setting."""
    names = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    names -= {step.argval for step in steps if step.opname == "MAKE_CELL"}  # its own, shared with an inner function
    # In `cache[key] = value` and `log.append(value)`, the change begins in the source where the name does.
    changes = [step for step in steps if step.opname in ("STORE_SUBSCR", "STORE_ATTR") or _adds(step)]
    places = {_place(step) for step in changes} - {None}
    loads = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST")
    return names | {step.argval for step in steps if step.opname.startswith(loads) and _place(step) in places}


def _adds(step: dis.Instruction) -> bool:
    return step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval in ("append", "extend", "add", "setdefault")


def _place(step: dis.Instruction) -> tuple[int | None, int] | None:
    at = step.positions
    return None if at is None or at.col_offset is None else (at.lineno, at.col_offset)


class _Describer:
    def __init__(self, own_packages: set[str]) -> None:
        self.own_packages = own_packages | {"__main__"}
        self.open: list[int] = []

    def _is_library(self, module: str | None) -> bool:
        if _package(module) in {*sys.stdlib_module_names, "lesion"}:
            return True
        file = getattr(sys.modules.get(module or ""), "__file__", None)
        if not file or _package(module) in self.own_packages:
            return False
        return _is_installed(Path(file).resolve())

    def describe(self, value: Any) -> str:
        if value is None or type(value) in (bool, int, float, complex, str, bytes, range):
            return repr(value)
        if id(value) in self.open:  # it refers to itself
            return f"<{len(self.open) - self.open.index(id(value))} up>"
        self.open.append(id(value))
        try:
            return hashlib.sha256(ascii(self._parts(value)).encode()).hexdigest()
        finally:
            self.open.pop()

    def _all(self, *values: Any) -> list[str]:
        return [self.describe(value) for value in values]

    def _parts(self, value: Any) -> Any:
        kind = type(value).__name__
        if isinstance(value, Mapping):
            # A dict built from a set has another order in each process.
            return kind, sorted(self._all(key, each) for key, each in value.items())
        if isinstance(value, Set):
            return kind, sorted(self._all(*value))
        if isinstance(value, list | tuple):
            return kind, self._all(*value)
        if isinstance(value, CodeType):
            return self._code(value)
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, MethodType):
            return self._all(value.__func__, value.__self__)
        if isinstance(value, partial):
            return self._all(value.func, value.args, value.keywords)
        if isinstance(value, property):
            return self._all(value.fget)
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, type):
            if self._is_library(value.__module__):
                return value.__module__, value.__qualname__
            members = {name: each for name, each in vars(value).items() if name not in OF_A_CLASS}
            return self._all(value.__bases__, members)
        return self._object(value)

    def _object(self, value: Any) -> Any:
        if isinstance(value, re.Pattern):
            return value.pattern, value.flags
        if isinstance(value, Template):
            return value.template
        if _package(type(value).__module__) in ("numpy", "pandas", "torch"):
            for export in ("to_dict", "tolist"):
                if hasattr(value, export):
                    return self._all(getattr(value, export)())
        if isinstance(value, Enum):
            return value.name, self.describe(value.value)
        if isinstance(value, PurePath) or type(value).__module__ in ("decimal", "fractions", "datetime"):
            return repr(value)
        if not self._is_library(type(value).__module__):
            slots = {name: getattr(value, name, None) for name in getattr(type(value), "__slots__", ())}
            return self._all(type(value), getattr(value, "__dict__", None), slots)
        if type(value).__name__ in ("SimpleNamespace", "Namespace"):
            return self._all(vars(value))
        # A library's object, such as a client or a cache, has state that differs in every process.
        if not callable(value) and not isinstance(value, classmethod):
            return self._all(type(value))
        owner = getattr(value, "__self__", None)
        name = getattr(value, "__name__", None) if not hasattr(value, "__wrapped__") else None
        getter = repr(value) if type(value).__module__ == "operator" else None
        return self._all(type(value), name, getter, owner, getattr(value, "__wrapped__", None))

    def _function(self, function: FunctionType) -> Any:
        code, cells = function.__code__, {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # not assigned yet
                cells[name] = cell.cell_contents
        if self._is_library(function.__globals__.get("__name__")):  # as a decorator, it may wrap the user's
            return function.__qualname__, self._all(*filter(isfunction, cells.values()))
        steps = [step for each in _codes(code) for step in dis.get_instructions(each)]
        names = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        used = {name: function.__globals__[name] for name in names if name in function.__globals__} | cells
        for step in steps:
            if step.opname == "IMPORT_NAME" and (source := self._own_source(step.argval)):
                used[f"import {step.argval}"] = source
        attributes = {name for each in _codes(code) for name in each.co_names}
        for name, module in list(used.items()):
            if isinstance(module, ModuleType) and not self._is_library(module.__name__):
                used |= {f"{name}.{each}": vars(module)[each] for each in attributes if each in vars(module)}
        parameters = code.co_varnames[: code.co_argcount]
        used |= dict(zip(reversed(parameters), reversed(function.__defaults__ or ()), strict=False))
        used |= function.__kwdefaults__ or {}
        state = _written(steps)
        return self._code(code), self.describe({name: each for name, each in used.items() if name not in state})

    def _own_source(self, module: str) -> bytes | None:
        """A module that a function imports as it runs may not be loaded yet, so its file stands for it."""
        with suppress(ImportError, ValueError, OSError):
            spec = find_spec(module)
            if spec and spec.has_location and spec.origin:
                file = Path(spec.origin).resolve()
                if _package(module) in self.own_packages or not _is_installed(file):
                    return file.read_bytes()
        return None

    def _code(self, code: CodeType) -> Any:
        """Its steps, with their constants in place: line numbers and docstrings fall away."""
        steps = [step for step in dis.get_instructions(code) if step.opname not in ("NOP", "EXTENDED_ARG")]
        offsets = [step.offset for step in steps]
        described = []
        for step in steps:
            if step.opcode in dis.hasjrel or step.opcode in dis.hasjabs:
                argument = str(bisect_left(offsets, step.argval))
            else:
                argument = self.describe(code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval)
            described.append((step.opname, argument))
        return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], described
