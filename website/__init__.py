"""What Sphinx needs to build the site from the Markdown pages: `tox -e docs`."""
