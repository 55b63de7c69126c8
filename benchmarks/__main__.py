"""Run with `python benchmarks`, or name some parts: `python benchmarks slopes shapes`."""

import sys

import functions
import peers

chosen = set(sys.argv[1:])
if not chosen or chosen - {"shapes", "functions"}:
    peers.main(chosen)
if not chosen or "shapes" in chosen:
    functions.shapes()
if not chosen or "functions" in chosen:
    functions.main()
