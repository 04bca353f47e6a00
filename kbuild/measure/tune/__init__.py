"""Which is best? Search a recipe's choices for the fastest that is right."""
