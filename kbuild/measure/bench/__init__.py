"""How fast is it? Device time for the whole plan, beside its peers and the card's ceilings."""
