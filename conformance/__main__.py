"""`python -m conformance` is the `refopt` command."""

from conformance.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
