"""Fails if files import each other, directly or through others. Imports inside functions count."""

import graphlib
import sys

import grimp

graph = grimp.build_graph("attnres_jax", "experiments", "sweeps", "analysis", cache_dir=None)
imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
try:
    graphlib.TopologicalSorter(imports).prepare()
except graphlib.CycleError as error:
    sys.exit("These files import each other: " + " -> ".join(reversed(error.args[1])))
