"""Sphinx's settings. `make manual` builds the pages, and runs the notebooks."""

from daskgen import __version__

project = "daskgen"
release = __version__
extensions = [
    "myst_nb",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "sphinx_click",
]
html_theme = "furo"
html_show_copyright = False

myst_heading_anchors = 3
nb_execution_mode = "force"
nb_execution_in_temp = True
nb_execution_raise_on_error = True
nb_execution_timeout = 300
nb_merge_streams = True

default_role = "literal"
autodoc_typehints = "none"
napoleon_google_docstring = False
napoleon_use_param = False
napoleon_custom_sections = [("Returns", "notes_style")]
