"""The longer printers, and those that several commands share."""
