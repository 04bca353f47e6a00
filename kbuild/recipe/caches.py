"""The caches' settings, from `kbuild.toml` and the environment."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from pathlib import Path

from kbuild.base.errors import Location, RecipeError, UsageError
from kbuild.recipe import keys
from kbuild.recipe.document import Node
from kbuild.recipe.model import Project, RemoteCacheSettings

# fsspec's wrapping file systems keep files of their own outside the cache, and some unpickle them.
_WRAPPERS = ("blockcache", "cached", "filecache", "simplecache", "reference", "dir", "dask")
_UNITS = {"k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}


def read_size(text: str, where: Location | None) -> int:
    found = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) *([kmgt])(?:i?b)?", text.strip().lower())
    if not found:
        raise RecipeError(f"`{text}` is not a size", where, 'write it with a unit, such as "10GB"')
    return int(float(found[1]) * _UNITS[found[2]])


def _url(text: str, base: Path, where: Location | None) -> str:
    protocol, has_protocol, _ = text.partition("://")
    is_chain = re.match(r"(\w+(://[^\[]*)?)?::", text)  # such as simplecache::s3://bucket
    if is_chain or protocol.lower() in _WRAPPERS or not text:
        hint = "give a folder, or a plain URL such as s3://bucket/kbuild"
        raise RecipeError("a remote cache cannot be empty, or a chain of file systems", where, hint)
    return text if has_protocol else os.path.normpath(base / os.path.expanduser(text))


def read_remote(node: Node, base: Path) -> RemoteCacheSettings:
    if isinstance(node.value, str):
        return RemoteCacheSettings(_url(node.text(), base, node.where))
    table = node.table(keys.REMOTE, keys.PROJECT)
    url = table.need("url", '"s3://bucket/kbuild"')
    remote = RemoteCacheSettings(_url(url.text(), base, url.where))
    if write := table.get("write"):
        remote = replace(remote, write=write.expect(bool))
    if options := table.get("options"):
        remote = replace(remote, options=options.expect(dict))
    if timeout := table.get("timeout"):
        if type(timeout.value) not in (int, float) or not 0 < timeout.value <= 3600:
            raise timeout.error("`timeout` is a number of seconds, up to 3600")
        remote = replace(remote, timeout=timeout.value)
    return remote


def from_environment(name: str) -> tuple[str, Location]:
    text = os.environ.get(name, "")
    return text, Location(None, f"{name}={text}", len(name) + 1, len(text))


def remote_of(project: Project) -> RemoteCacheSettings | None:
    """Return the project's remote cache, as KBUILD_REMOTE and KBUILD_REMOTE_WRITE change it."""
    remote = project.remote
    url, where = from_environment("KBUILD_REMOTE")
    if url == "off":
        return None
    if url:
        remote = replace(remote or RemoteCacheSettings(""), url=_url(url, Path.cwd(), where))
    write, where = from_environment("KBUILD_REMOTE_WRITE")
    if write.lower() not in ("", "0", "1", "true", "false"):
        raise UsageError("KBUILD_REMOTE_WRITE is 1 or 0", where)
    if remote and write:
        remote = replace(remote, write=write.lower() in ("1", "true"))
    return remote


def limit_of(project: Project) -> int:
    """Return the local cache's limit in bytes. KBUILD_CACHE_LIMIT replaces the project's."""
    text, where = from_environment("KBUILD_CACHE_LIMIT")
    return read_size(text, where) if text else project.cache_limit
