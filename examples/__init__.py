"""Programs that use refopt. Run each from the repository root: `python -m examples.NAME`."""
