"""The one planner: a configuration's planning as steps over values that a call will give.

The commands evaluate the steps. `load` and packages print them as Python or C. `recipe_planner`
has the steps that need only the recipe, so `kbuild plan` and the tuner's pruning need no compiler.
`artifact_planner` adds those that need the compiled kernels.
"""
