"""A cache that a team shares, in a folder and on a real S3 server; and the local one's limit."""

import io
import json
import os
import shutil
import socket
import subprocess
import threading
import time
import zipfile
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from conftest import KBUILD, free_port, wait_for
from tunable import RECIPE, SOURCE

from kbuild.base.worker import Worker
from kbuild.build.cache.manifest import FILES, _digest
from kbuild.build.cache.store import Cache

pytestmark = pytest.mark.own_cache


@pytest.fixture
def team(box):
    box.kernel(SOURCE, RECIPE)
    box.write("kbuild.toml", 'remote = { url = "../shared", write = true }')
    return box


def as_new_runner(box, *command):
    shutil.rmtree(box.cache / "v1/artifacts", ignore_errors=True)
    outcome = box.json(*(command or ["compile", "--all-params"]))
    assert outcome.code == 0, outcome.err
    return outcome


def stored():
    return {path: path.read_bytes() for path in Path("../shared").rglob("*") if path.is_file()}


def assert_one_warning_and_a_local_build(outcome, said):
    assert set(outcome.statuses) == {"built"}
    (warning,) = outcome.err.splitlines()
    assert warning.startswith("warning: the remote cache") and said in warning


def test_one_runner_compiles_and_the_next_downloads(team, monkeypatch):
    first = as_new_runner(team)
    files = [entry.files() for entry in team.entries()]
    assert first.statuses == ["built"] * 3 and len(stored()) == 3
    monkeypatch.setattr("kbuild.build.builder.Builder._compile", lambda *a: pytest.fail("compiled"))
    second = as_new_runner(team)
    assert [(r["status"], r["downloaded"]) for r in second.results] == [("cached", True)] * 3
    assert [entry.files() for entry in team.entries()] == files and not second.err
    assert not team.json("compile").only["downloaded"]


def test_host_code_is_neither_sent_nor_taken(team):
    as_new_runner(team, "verify", "--device", "cpu", "--no-edges")
    (path,) = stored()
    assert sorted(zipfile.ZipFile(path).namelist()) == sorted(FILES)
    own = sorted((team.cache / "v1/host").iterdir())
    with zipfile.ZipFile(path, "a") as bundle:
        for name in (f"../../../host/{own[0].name}", "../../x", str(team.folder / "x"), "x"):
            bundle.writestr(name, b"planted")
    assert as_new_runner(team, "compile").only["downloaded"]
    everything = [p for p in team.folder.parent.rglob("*") if p.is_file()]
    assert not [p for p in everything if p.read_bytes() == b"planted"]


def test_a_remote_is_read_only_unless_told(team, monkeypatch):
    Path("../shared").mkdir()
    team.write("kbuild.toml", 'remote = "../shared"')
    assert not as_new_runner(team, "compile").err and not stored()
    assert "no remote cache to write to" in team.run("cache", "push").err
    monkeypatch.setenv("KBUILD_REMOTE_WRITE", "1")
    assert [team.json("cache", "push").statuses for _ in range(2)] == [["pushed"], []]
    monkeypatch.setenv("KBUILD_REMOTE", "off")
    assert as_new_runner(team, "compile").statuses == ["built"]


def repacked(data, change):
    files = {name: zipfile.ZipFile(io.BytesIO(data)).read(name) for name in FILES}
    change(files)
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as bundle:
        for name, content in files.items():
            bundle.writestr(name, content)
    return archive.getvalue()


def resigned(**changes):
    def change(files):
        manifest = json.loads(files["manifest.json"]) | changes
        del manifest["checksum"]
        files["manifest.json"] = json.dumps({**manifest, "checksum": _digest(manifest)})

    return change


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda data, other: data[: len(data) // 2], "cannot be unpacked"),
        (lambda data, other: other, "belongs to another key"),
        (lambda data, other: repacked(data, lambda f: f.update({"kernel.cubin": b"x"})), "kernel.cubin does not match"),
        (lambda data, other: repacked(data, resigned(kernels=[{"name": 1}])), "does not describe an artifact"),
    ],
)  # fmt: skip
def test_damaged_entries_cost_one_warning_and_are_mended(team, spoil, said):
    as_new_runner(team)
    sound = stored()
    contents = list(sound.values())
    for index, path in enumerate(sound):
        path.write_bytes(spoil(contents[index], contents[index - 1]))
    assert_one_warning_and_a_local_build(as_new_runner(team), said)
    assert stored() == sound


def test_an_entry_of_a_later_format_is_left_alone(team):
    as_new_runner(team, "compile")
    ((path, data),) = stored().items()
    path.write_bytes(later := repacked(data, resigned(format=2)))
    assert_one_warning_and_a_local_build(as_new_runner(team, "compile"), "has format 2")
    assert path.read_bytes() == later


@pytest.mark.parametrize(
    ("remote", "said"),
    [
        ('"../not mounted"', "cannot be read"),
        ('"nonsense://x"', "Protocol not known"),
        ('{ url = "k.toml/below", write = true }', "cannot be read"),
    ],
)
def test_a_remote_that_is_not_there_costs_one_warning(team, remote, said):
    team.write("kbuild.toml", f"remote = {remote}")
    assert_one_warning_and_a_local_build(as_new_runner(team), said)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('remote = "simplecache::s3://b"', "kbuild.toml:1:11: error: a remote cache cannot be"),
        ('remote = { url = "x", timeout = 0 }', "`timeout` is a number of seconds"),
        ('remote = { url = "x", writ = true }', "did you mean `write`?"),
        ('cache_limit = "10"', "write it with a unit"),
    ],
)
def test_bad_settings_are_refused(team, text, said):
    team.write("kbuild.toml", text)
    outcome = team.run("compile")
    assert outcome.code == 2 and said in outcome.err


@pytest.fixture
def credentials(monkeypatch):
    """With these set, the S3 client looks nowhere else for any."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    given = {"ACCESS_KEY_ID": "tester", "SECRET_ACCESS_KEY": "not-a-secret"}
    given |= {"EC2_METADATA_DISABLED": "true", "DEFAULT_REGION": "us-east-1", "MAX_ATTEMPTS": "1"}
    for name, value in given.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def use_s3(box, port, timeout=20):
    options = f'{{ endpoint_url = "http://127.0.0.1:{port}" }}'
    box.write(
        "kbuild.toml",
        f'remote = {{ url = "s3://team/kb", write = true, timeout = {timeout}, options = {options} }}',
    )


@pytest.fixture
def minio(tmp_path, credentials):
    if not shutil.which("minio"):
        pytest.skip("no MinIO")
    port, folder = free_port(), tmp_path / "minio"
    (folder / "team").mkdir(parents=True)  # a bucket
    settings = {"ROOT_USER": "tester", "ROOT_PASSWORD": "not-a-secret"}
    settings |= {"BROWSER": "off", "UPDATE": "off"}
    server = subprocess.Popen(
        ["minio", "server", "--quiet", "--address", f"127.0.0.1:{port}", folder],
        env={**os.environ, "HOME": str(tmp_path)} | {f"MINIO_{k}": v for k, v in settings.items()},
    )
    try:
        import s3fs

        store = s3fs.S3FileSystem(endpoint_url=f"http://127.0.0.1:{port}", use_listings_cache=False)
        wait_for(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0)
        wait_for(lambda: store.ls("") == ["team"])
        yield server, port, store
    finally:
        server.kill()
        server.wait()


def test_s3_serves_the_team_until_it_is_corrupt_refuses_or_is_down(team, minio, monkeypatch):
    server, port, store = minio
    use_s3(team, port)
    key = as_new_runner(team, "compile").only["key"]
    path = f"team/kb/v1/{key[:2]}/{key}.zip"
    assert store.find("team") == [path]
    assert as_new_runner(team, "compile").only["downloaded"]
    store.pipe_file(path, b"rubbish")
    assert_one_warning_and_a_local_build(as_new_runner(team, "compile"), "has a damaged entry")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistaken")
    assert_one_warning_and_a_local_build(as_new_runner(team, "compile"), "PermissionError")
    server.kill()
    use_s3(team, port, timeout=3)
    assert_one_warning_and_a_local_build(as_new_runner(team), "cannot be read")


@pytest.fixture
def server(credentials):
    """Answers each request with its `status` and S3's error `code`, or else serves its `files`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, body = own.status, f"<Error><Code>{own.code}</Code></Error>".encode()
            if self.path in own.files:
                status, body = 200, own.files[self.path]
            elif "list-type" in self.path and own.code == "NoSuchKey":
                status, body = 200, b"<ListBucketResult><KeyCount>0</KeyCount></ListBucketResult>"
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as own:
        own.files = {}
        threading.Thread(target=own.serve_forever, args=[0.01], daemon=True).start()
        yield own
        own.shutdown()


@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_a_server_s_error_is_not_taken_for_a_miss(team, server, monkeypatch, scheme):
    endpoint = f"http://127.0.0.1:{server.server_port}"
    as_new_runner(team, "compile")
    (path,) = stored()
    remote = f'"{endpoint}/team"'
    answers = {(403, "AccessDenied"): "403", (500, "InternalError"): "500"}
    if scheme == "s3":
        remote = f'{{ url = "s3://team", options = {{ endpoint_url = "{endpoint}" }} }}'
        answers[403, "AccessDenied"] = "PermissionError"
        answers[500, "InternalError"] = "Internal Server Error"
        answers[404, "NoSuchBucket"] = "the bucket does not exist"
    team.write("kbuild.toml", f"remote = {remote}")
    worker = Worker()  # One for all the runs, since it takes a second to import s3fs.
    monkeypatch.setattr("kbuild.build.cache.remote.Worker", lambda: worker)
    monkeypatch.setattr("kbuild.build.cache.remote._close_all", lambda workers: None)
    command = ("compile", "--all-params", "--jobs", "1")
    with closing(worker):
        for (server.status, server.code), said in answers.items():
            assert_one_warning_and_a_local_build(as_new_runner(team, *command), said)
        server.status, server.code = 404, "NoSuchKey"
        server.files[f"/team/{path.relative_to('../shared')}"] = path.read_bytes()
        outcome = as_new_runner(team, *command)
    assert (outcome.statuses, outcome.err) == (["cached", "built", "built"], "")


def test_a_server_that_never_answers_is_given_up_on_once(team, credentials):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        use_s3(team, silent.getsockname()[1], timeout=2)
        outcome = as_new_runner(team, "compile", "--all-params", "--jobs", "1")
    assert_one_warning_and_a_local_build(outcome, "did not answer within 2 s")


def build(box, block):
    return box.json("compile", "k.toml", "--set", f"BLOCK={block}").only["key"]


def test_the_least_recently_used_go_first(box, monkeypatch):
    box.kernel(SOURCE, RECIPE)
    shutil.rmtree(box.cache / "v1/host")
    keys = [build(box, block) for block in (32, 64, 96)]
    for age, key in zip((3, 2, 1), keys, strict=True):
        os.utime(Cache(box.cache).entry("k", key).path, (0, time.time() - 3600 * age))
    build(box, 32)  # the oldest is used again
    monkeypatch.setenv("KBUILD_CACHE_LIMIT", f"{box.entries()[0].size() * 3.9 / 1024}KB")
    keys.append(build(box, 128))
    assert {entry.key for entry in box.entries()} == {keys[0], keys[2], keys[3]}


def test_kbuilds_own_kernels_keep_to_the_projects_caches(team, simulated, monkeypatch):
    team.edit("kbuild.toml", "remote", 'cache_limit = "99GB"\nremote')
    limits = set()
    monkeypatch.setattr(Cache, "trim", lambda self, limit, keep: limits.add(limit))
    assert team.run("bench").code == 0
    assert limits == {99 << 30} and len(stored()) == len(team.entries()) > 1


def test_builds_that_trim_each_others_entries_all_succeed(box, unoptimised_cxx):
    box.kernel(SOURCE, RECIPE)
    box.write("kbuild.toml", 'cache_limit = "1KB"')
    commands = [["verify", "--device", "cpu", "--no-edges"]]
    commands += [["compile", f"--set=BLOCK={b}", f"--set=BLOCK={b + 32}"] for b in (32, 64, 96)]
    running = [subprocess.Popen([*KBUILD, *c], stderr=subprocess.PIPE) for c in commands]
    assert [(p.communicate()[1], p.returncode) for p in running] == [(b"", 0)] * 4
    build(box, 512)
    assert len(box.entries()) == 1 and box.run("cache", "verify").code == 0
