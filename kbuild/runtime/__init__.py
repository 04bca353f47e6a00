"""Makes a call: checks the arrays, chooses the lock's entry, and launches the work.

Every wheel that `kbuild pack` makes has a copy of this package. So it imports only the standard
library, and its own modules by relative names.
"""
