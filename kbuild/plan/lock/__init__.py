"""`kbuild.lock`: the tuner's winners, which of them a case gets, and whether they still hold."""
