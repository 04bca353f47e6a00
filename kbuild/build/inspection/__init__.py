"""What the compiler made of a recipe."""
