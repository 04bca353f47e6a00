"""What users take away: `kbuild.load`, packages, reports and drafted recipes."""
