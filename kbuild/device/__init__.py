"""Where artifacts run: one protocol, and the devices behind it."""
