"""`kbuild init`: start a project, or draft recipes for an existing `.cu` file."""
