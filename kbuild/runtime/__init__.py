"""Calls kernels on an application's arrays, for `kbuild.load` and for packages.

Every wheel that `kbuild pack` makes has a copy. So this imports only the standard library,
`kbuild.dtypes` and `kbuild.rounding`.
"""
