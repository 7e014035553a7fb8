"""`python -m gpusim some.module [arguments]` runs a module as a program, on the simulated GPU."""

import runpy
import sys

import gpusim


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit("usage: python -m gpusim some.module [arguments]")
    if reason := gpusim.unavailable():
        sys.exit(reason)
    gpusim.install()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
