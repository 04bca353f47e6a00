"""Search a recipe's choices for the fastest configuration that gives the right results."""
