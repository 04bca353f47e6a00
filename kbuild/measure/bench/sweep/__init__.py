"""`bench --sweep`: time many drawn shapes, and judge them together."""
