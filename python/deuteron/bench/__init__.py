"""The benchmark behind `deuteron bench`; docs/benchmark.md describes its method.

Its stable interface is the command line and the results file, not these modules.
"""
