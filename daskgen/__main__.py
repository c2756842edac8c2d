"""`python -m daskgen`."""

from daskgen.cli import run

if __name__ == "__main__":
    run()
