"""The Sphinx site: `sphinx-build -W docs docs/_build`."""

import shutil
from importlib.metadata import version as installed
from pathlib import Path

project = "cellsde"
copyright = "2027, the cellsde developers"
release = installed("cellsde")

extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon", "sphinx.ext.viewcode"]
templates_path = ["_templates"]
exclude_patterns = ["_build"]
default_role = "literal"

autodoc_typehints = "none"
autodoc_default_options = {"members": True}
napoleon_google_docstring = False
napoleon_use_ivar = True
napoleon_use_rtype = False
napoleon_custom_sections = [("Returns", "notes_style")]
myst_enable_extensions = ["amsmath", "colon_fence", "deflist", "dollarmath"]
myst_heading_anchors = 3
# The tutorials are stored with their outputs. The gallery asks to be run in its own header.
nb_execution_mode = "off"
nb_execution_raise_on_error = True
nb_execution_timeout = 300

html_theme = "sphinx_book_theme"
html_title = project

# Sphinx reads only what is under its own folder.
docs = Path(__file__).parent
shutil.copytree(docs.parent / "tutorials", docs / "tutorials", dirs_exist_ok=True)
