"""Print a table of times and ratios for each suite. Peers that are not installed are left out."""

import argparse
import importlib
import re

from bench import avx2, harness

SUITES = ["matrices", "tables", "information", "association", "search", "trees", "aggregates", "features", "gradients"]
ON_REQUEST = ["sweep", "functions", "scale", "startup", "gpu", "gpu_counts"]

parser = argparse.ArgumentParser("python -m bench", description=__doc__)
parser.add_argument("suites", nargs="*", help=f"by default {', '.join(SUITES)}; on request {', '.join(ON_REQUEST)}")
parser.add_argument("--only", default="", help="a regular expression for the names of cases")
parser.add_argument("--chart", help="draw the headline cases to this file")
parser.add_argument("--avx2", action="store_true", help="hold gpuprox and its peers to AVX2 without VNNI")
arguments = parser.parse_args()
if arguments.avx2:
    avx2.hold()

results = []
for suite in arguments.suites or SUITES:
    module, own = importlib.import_module(f"bench.{suite}"), []
    if hasattr(module, "main"):
        module.main()
        continue
    print(f"\n### {suite}\n\n{harness.HEADER}")
    for case in module.cases():
        if re.search(arguments.only, case.name):
            own.append(harness.measure(case, getattr(module, "CLOCK", harness.Clock())))
            print(harness.line(own[-1]), flush=True)
    if suite == "sweep":
        print("\nThe worst:\n", *map(harness.line, sorted(own, key=harness.ratio)[:15]), sep="\n")
    results += own
if arguments.chart:
    importlib.import_module("bench.chart").draw(results, arguments.chart)
