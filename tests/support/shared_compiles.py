"""Compile each job once in a run, though its recipe has another name or its test another cache."""

import pickle

from kbuild.base.files import replace_file
from kbuild.build.builder import Builder
from kbuild.build.cache.manifest import make_key
from kbuild.plan.artifact import Artifact


def share_compiles(monkeypatch, cache, folder):
    """Keep what is compiled for `cache` in `folder`. Any other cache still starts its compiler."""
    compile_anew = Builder._compile

    def compile_once(builder, lookup, *workers):
        if builder.cluster or lookup.cache.root != cache:
            return compile_anew(builder, lookup, *workers)
        file = folder / make_key(str(lookup.job.compiler.path), "", lookup.inputs)
        if file.exists():
            return pickle.loads(file.read_bytes())
        result = compile_anew(builder, lookup, *workers)
        if isinstance(result, Artifact):
            replace_file(file, pickle.dumps(result))
        return result

    monkeypatch.setattr(Builder, "_compile", compile_once)
