"""Tune a recipe over a sample of its shapes, and write a rule for all of them to the lock."""
