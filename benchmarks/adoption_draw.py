"""Draw kernels for adoption.py by a rule that leaves no choice, and print their rows.

The packages, the files of each, and the kernels of each file are put in the order of the SHA-256
of the seed and their name. Each package then gives the first kernel of its first file, until there
are enough. A file or a kernel is passed over if `init` was developed on one of the same name, so
that no copy is drawn. So is a file that mentions a texture, since kbuild refuses those.
"""

import argparse
import hashlib
import itertools
import re
import sys
from pathlib import Path

import tomli
from adoption import DOWNLOADS, KERNELS, fetch

from kbuild.build.toolchain.cpp import find_kernels

TEXTURE = re.compile(r"\btex[123]D|(Texture|Surface|tex)Object")


def shuffled(names, seed):
    return sorted(set(names), key=lambda name: hashlib.sha256(f"{seed} {name}".encode()).digest())


def known_names(listed):
    names = {name for each in listed["also_tried"] for name in each.split()}
    rows = (row for row in listed["kernel"] if not row.get("unseen"))
    return names.union(*((Path(row["file"]).name, row["kernel"]) for row in rows))


def kernels_of(package, seed, known):
    """Yield a file and the name of one of its kernels, for each of a package's files in turn."""
    folder = fetch(package, DOWNLOADS)
    paths = (path for path in folder.rglob("*.cu*") if path.suffix in (".cu", ".cuh"))
    for file in shuffled((str(path.relative_to(folder)) for path in paths), seed):
        text = (folder / file).read_text(errors="replace")
        names = {kernel.name.rpartition("::")[2] for kernel in find_kernels(text)} - known
        names = {name for name in names if not name.isupper()}  # Those are macros.
        if not names or Path(file).name in known:
            continue
        if TEXTURE.search(text):
            print(f"passed over for its textures: {package} {file}", file=sys.stderr)
        else:
            kernel = shuffled(names, seed)[0]
            known |= {Path(file).name, kernel}
            yield file, kernel


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed")
    parser.add_argument("count", type=int)
    parser.add_argument("--half", choices=("held_out", "development"), default="held_out")
    options = parser.parse_args()
    listed = tomli.loads(KERNELS.read_text())
    known = known_names(listed)
    packages = shuffled(listed["packages"][options.half], options.seed)
    rounds = itertools.zip_longest(*(kernels_of(each, options.seed, known) for each in packages))
    drawn = (pair for each in rounds for pair in zip(packages, each, strict=True) if pair[1])
    for package, (file, kernel) in itertools.islice(drawn, options.count):
        print(f'\n[[kernel]]\npackage = "{package}"\nfile = "{file}"\nkernel = "{kernel}"')
        if options.half == "held_out":
            print("unseen = true")


if __name__ == "__main__":
    main()
