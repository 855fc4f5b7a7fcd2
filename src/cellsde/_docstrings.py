"""Substitution of sections that several docstrings have in common."""

import re
from collections.abc import Callable
from inspect import cleandoc


def insert_docstring_sections[F](**sections: str) -> Callable[[F], F]:
    """Return a decorator that replaces each docstring line of the form `{name}` with `sections[name]`."""

    def update_docstring(function: F) -> F:
        template = cleandoc(function.__doc__ or "")
        function.__doc__ = re.sub(
            r"^\{(\w+)\}$", lambda match: cleandoc(sections[match[1]]), template, flags=re.MULTILINE
        )
        return function

    return update_docstring
