"""Sphinx's settings. `make docs` builds the site into build/docs."""

project = "bridgelens"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinxcontrib.mermaid"]
html_theme = "furo"
html_title = project
html_show_copyright = False

# The pages are also read in a repository browser, so they keep to its anchors and fences.
myst_heading_anchors = 4
myst_fence_as_directive = ["mermaid"]

autodoc_default_options = {"members": True}
autodoc_typehints = "none"
autodoc_member_order = "bysource"
default_role = "code"
napoleon_use_ivar = True


def setup(app):
    from pygments.lexers.special import TextLexer

    for language in ("csv", "output"):
        app.add_lexer(language, TextLexer)
