"""`kbuild pack`: recipes and the lock, as a wheel and as C that need no kbuild."""
