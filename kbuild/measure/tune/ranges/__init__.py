"""Tune a recipe over a sample of its shapes, and write a rule for all of them to the lock.

The modules one level up tune a single shape, and write an entry.
"""
