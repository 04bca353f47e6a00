"""Workers that are forked from a server which has done their imports.

A new interpreter takes up to a second to import NumPy, ml_dtypes and kbuild, and most tests start
one. A forked worker is as much a process of its own, with the test's folder and environment.
Commands that a test spawns start their workers in the usual way.
"""

import gc
import importlib
import os
import pickle
import socket
import subprocess
import sys
import threading
import traceback

from kbuild.base.worker import Worker, serve

_IMPORTS = (
    "ml_dtypes",
    "numpy.random",
    "kbuild.build.builder",
    "kbuild.build.render.template",
    "kbuild.build.toolchain.compile",
    "kbuild.build.toolchain.nvrtc_library",
    "kbuild.build.toolchain.nvrtc",
    "kbuild.device.cpu",
    "kbuild.measure.verify.runner",
)
_MOST_BYTES = 1 << 17  # in a request


def _startup_settings(environment):
    """Return the variables that a process reads only as it starts."""
    return {name: text for name, text in environment.items() if name.startswith(("LD_", "PYTHON"))}


class ForkServer:
    def __init__(self):
        self.settings = _startup_settings(os.environ)
        self._turn = threading.Lock()
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, __file__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def ask(self, request, files=()):
        with self._turn:
            socket.send_fds(self._socket, [pickle.dumps(request)], files)
            return pickle.loads(self._socket.recv(_MOST_BYTES))

    def close(self):
        self._socket.close()
        self._process.wait()


class _ForkedProcess:
    """What a Worker uses of a Popen."""

    def __init__(self, server, environment, replies):
        self._server = server
        self._code = None
        self._turn = threading.Lock()
        requests, ours = os.pipe()
        self.stdin = os.fdopen(ours, "wb")
        paths = [os.path.abspath(entry) for entry in sys.path]
        self.pid = server.ask((os.getcwd(), environment, paths), [requests, replies, 2])
        os.close(requests)

    def wait(self):
        with self._turn:
            if self._code is None:
                self._code = self._server.ask(self.pid)
        return self._code


class ForkedWorker(Worker):
    def __init__(self, server, environment=None):
        super().__init__(environment)
        self._server = server

    def _start(self):
        environment = {**os.environ, **self._environment}
        if _startup_settings(environment) != self._server.settings:
            return super()._start()
        ours, theirs = os.pipe()
        self._replies = os.fdopen(ours, "rb")
        self._process = _ForkedProcess(self._server, environment, theirs)
        os.close(theirs)
        return self._process


def _become_worker(request, files):
    folder, environment, paths = request
    requests, replies, output = files
    for file, number in ((requests, 0), (output, 1), (output, 2)):
        os.dup2(file, number)
    os.close(requests)
    os.close(output)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:] = paths
    importlib.invalidate_caches()
    sys.argv[1:] = [str(replies)]
    serve()


def _serve_forks(connection):
    """Answer a process's id with its exit code, and any other request with a new worker's id."""
    for name in _IMPORTS:
        importlib.import_module(name)
    gc.freeze()  # A collection in a worker would copy every page that these objects are on.
    while True:
        message, files, _, _ = socket.recv_fds(connection, _MOST_BYTES, 3)
        if not message:
            return
        request = pickle.loads(message)
        if isinstance(request, int):
            connection.send(pickle.dumps(os.waitstatus_to_exitcode(os.waitpid(request, 0)[1])))
        elif os.fork() == 0:
            try:
                os.setsid()  # A worker is killed by its group, so this comes before the answer.
                connection.send(pickle.dumps(os.getpid()))
                connection.close()
                _become_worker(request, files)
            except SystemExit as stop:
                os._exit(stop.code if isinstance(stop.code, int) else 1)
            except BaseException:
                traceback.print_exc()
            os._exit(1)
        for file in files:
            os.close(file)


if __name__ == "__main__":
    _serve_forks(socket.socket(fileno=int(sys.argv[1])))
