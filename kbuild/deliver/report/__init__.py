"""What leaves the tool as a file for people to look at."""
