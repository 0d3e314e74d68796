"""Checks the arguments of public calls against their annotations, so that a wrong one is named in one line.

Only the type is checked here, and loosely: whatever can stand for the annotated type is turned into it.
"""

import functools
import inspect
import os
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from types import FunctionType, NoneType, SimpleNamespace, UnionType
from typing import Any, Literal, Union, cast, get_args, get_origin, get_type_hints

from workbench.base.errors import UserError, unknown

_LISTS: tuple[Any, ...] = (Iterable, Sequence, list)
_WORDS: dict[Any, str] = {str: "a string", int: "a whole number", float: "a number", bool: "True or False"}
_WORDS |= {Path: "a path", NoneType: "None", Callable: "a function", Mapping: "a dict"} | dict.fromkeys(
    _LISTS, "a list"
)


class _Misfit(Exception):
    """`place` leads to the item at fault within a list or dict, as in "[0]"."""

    def __init__(self, value: object, hint: Any, place: str = "") -> None:
        self.value, self.hint, self.place = value, hint, place


def checked[Checked: Callable[..., Any]](target: Checked) -> Checked:
    """Decorates a function, or a class's constructor and public methods."""
    if not isinstance(target, type):
        return cast(Checked, checking(target))
    for name, member in list(vars(target).items()):
        if not name.startswith("_") or name in ("__init__", "__getitem__"):
            if isinstance(member, staticmethod):
                setattr(target, name, staticmethod(checking(member.__func__)))
            elif isinstance(member, FunctionType):
                setattr(target, name, checking(member))
    return cast(Checked, target)


def checking(function: Callable[..., Any]) -> Callable[..., Any]:
    if hasattr(function, "is_checked"):
        return function
    signature = inspect.signature(function)
    parameters = signature.parameters
    takes_any_name = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    names = [name for name in parameters if name != "self"]

    @functools.cache
    def hint_of(name: str) -> Any:
        annotated = SimpleNamespace(__annotations__={name: function.__annotations__.get(name, Any)})
        try:
            return get_type_hints(annotated, inspect.unwrap(function).__globals__)[name]
        except NameError:  # a type that is imported only for mypy
            return Any

    def title(arguments: tuple[Any, ...]) -> str:
        is_constructor = function.__name__ == "__init__"
        return f"{type(arguments[0]).__name__ if is_constructor else function.__name__}()"

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        for name in () if takes_any_name else keywords.keys() - parameters.keys():
            raise unknown(f"argument of {title(arguments)}:", name, names)
        try:
            bound = signature.bind(*arguments, **keywords)
        except TypeError as error:
            raise UserError(f"{title(arguments)}: {error}. Give options by name, as help() lists them.") from None
        for name, value in bound.arguments.items():
            hint, kind = hint_of(name), parameters[name].kind
            try:
                if kind is inspect.Parameter.VAR_POSITIONAL:
                    bound.arguments[name] = _each(value, hint)
                elif kind is not inspect.Parameter.VAR_KEYWORD:  # whatever takes those checks them
                    bound.arguments[name] = _fit(value, hint)
            except _Misfit as misfit:
                wanted, given = _describe(misfit.hint), " ".join(reprlib.repr(misfit.value).split())
                raise UserError(f"{title(arguments)}: `{name}{misfit.place}` must be {wanted}, not {given}.") from None
        return function(*bound.args, **bound.kwargs)

    vars(call)["is_checked"] = True
    return call


def _choices(hint: Any) -> tuple[Any, ...]:
    if get_origin(hint) is Literal:  # the function itself names the values, with the closest to a misspelt one
        return tuple(map(type, get_args(hint)))
    is_union = get_origin(hint) in (Union, UnionType)
    return tuple(choice for each in get_args(hint) for choice in _choices(each)) if is_union else (hint,)


def _fit(value: Any, hint: Any) -> Any:
    choices = _choices(hint)
    if Any in choices or type(value) in choices:
        return value
    for choice in sorted(choices, key=lambda each: get_origin(each) in _LISTS):  # a recipe is iterable, and no list
        kind, items = get_origin(choice) or choice, get_args(choice) or (Any,)
        if kind in _LISTS:
            if items[0] is Any or (items[0] is str and isinstance(value, str)):  # one name can stand for a list
                return value
            if _is_list(value):
                return _each(value, items[0])
        elif kind is Mapping and isinstance(value, Mapping):
            return {str(key) if items[0] is str else key: _item(each, items[-1], key) for key, each in value.items()}
        elif kind in (int, float, bool):
            with suppress(TypeError, ValueError, OverflowError):
                return _number(value, kind)
        elif kind is Path and isinstance(value, os.PathLike):
            return Path(os.fsdecode(value))
        elif isinstance(value, kind):
            return value
    raise _Misfit(value, hint)


def _is_list(value: object) -> bool:
    """An array with no axes and a pydantic model both claim to be iterable. A table would give its columns' names."""
    is_one_value = isinstance(value, str | bytes) or getattr(value, "ndim", 1) == 0 or hasattr(value, "model_dump")
    return isinstance(value, Iterable) and not (is_one_value or isinstance(value, Mapping) or hasattr(value, "columns"))


def _each(values: Iterable[Any], hint: Any) -> list[Any]:
    return [_item(each, hint, index) for index, each in enumerate(values)]


def _item(value: Any, hint: Any, key: object) -> Any:
    try:
        return _fit(value, hint)
    except _Misfit as misfit:
        raise _Misfit(misfit.value, misfit.hint, f"[{key!r}]{misfit.place}") from None


def _number(value: Any, kind: type) -> Any:
    """numpy's and torch's numbers become Python's, which keys and JSON need. An int stays one."""
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    if not hasattr(type(number), "__float__") or hasattr(number, "ndim") or (type(number) is bool and kind is not bool):
        raise TypeError
    if kind is float:
        return number if isinstance(number, int) else float(number)
    if kind(number) != number:
        raise ValueError
    return kind(number)


def _describe(hint: Any) -> str:
    kinds = (get_origin(each) or each for each in _choices(hint))
    *others, last = dict.fromkeys(_WORDS.get(kind) or f"a wb.{kind.__name__}" for kind in kinds)
    return f"{', '.join(others)} or {last}" if others else last
