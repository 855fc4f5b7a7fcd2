import re

import pytest

import cellsde as cs

PUBLIC_FUNCTIONS = [
    (package_name, function_name)
    for package_name in ("pp", "tl", "pl", "get", "datasets")
    for function_name in getattr(cs, package_name).__all__
]


@pytest.mark.parametrize(("package_name", "function_name"), PUBLIC_FUNCTIONS)
def test_docstring_template_substitution_is_well_formed(package_name, function_name):
    docstring = getattr(getattr(cs, package_name), function_name).__doc__
    assert not re.search(r"^\s*\{\w+\}$", docstring, re.MULTILINE), "a template placeholder was not substituted"
    for paragraph in re.split(r"\n\s*\n", docstring):
        assert paragraph.count("`") % 2 == 0, f"unbalanced backticks in {paragraph!r}"
        # A substitution inside a quoted key, such as "{key}_fates", inserts a line break and indentation.
        assert not any(re.search(r'"\w+\n +\w', code) for code in re.findall(r"`([^`]*)`", paragraph))
