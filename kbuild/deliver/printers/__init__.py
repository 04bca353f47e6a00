"""The planner as source code: Python for `load` and wheels, and C for libraries."""
