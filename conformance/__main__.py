"""`python -m conformance` is the `refopt` command."""

from conformance.commands.main import main

if __name__ == "__main__":
    raise SystemExit(main())
