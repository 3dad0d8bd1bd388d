"""Compares methods on the same five folds of a data set, and writes a report.

python examples/compare.py DATA
"""

import sys

import cilcore
import cilcore_report

sweep = cilcore.sweep(
    "baselines/er",
    "aga",
    "general",
    data=sys.argv[1],
    folds=5,
    plugins=[cilcore.ProgressBars()],
)
print(sweep.comparison.markdown())
print(cilcore_report.report(sweep.folder))
