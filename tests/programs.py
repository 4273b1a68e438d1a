"""A PostgreSQL server on loopback, and a browser. As a script, it says whether one of them is installed."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path

PASSWORD = "hunter-two"
_ELSEWHERE = [Path(__file__).parents[1] / ".venv-postgresql/bin", *Path("/usr/lib/postgresql").glob("*/bin")]
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


def find(program):
    return shutil.which(program, path=os.pathsep.join([os.environ["PATH"], *map(str, _ELSEWHERE)]))


class PostgreSQL:
    """A cluster of its own. PostgreSQL refuses to run as root, so root runs it as nobody."""

    def __init__(self, folder):
        assert find("initdb"), "PostgreSQL is missing. Run `make programs`."
        self._programs, self._folder = Path(find("initdb")).resolve().parent, folder
        self._user = "nobody" if os.geteuid() == 0 else None
        (folder / "password").write_text(PASSWORD)
        if self._user:
            for path in (folder, folder / "password"):
                shutil.chown(path, self._user)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self._run("initdb", "-Uowner", "--pwfile=password", "-Amd5", "-EUTF8", "--locale=C", "--no-sync")

    def start(self):
        flags = f"-h 127.0.0.1 -p {self._port} -c unix_socket_directories= -c fsync=off"
        self._run("pg_ctl", "start", "-l", "log", "-o", flags)

    def crash(self):
        self._run("pg_ctl", "stop", "-m", "immediate")

    def new_state(self):
        """The URL of an empty schema."""
        import psycopg

        url, name = f"postgresql://owner:{PASSWORD}@127.0.0.1:{self._port}/postgres", f"s{uuid.uuid4().hex}"
        with psycopg.connect(url) as connection:
            connection.execute(f"CREATE SCHEMA {name}")
        return f"{url}?options=-csearch_path%3D{name}"

    def _run(self, program, *arguments):
        command = [self._programs / program, "-D", "data", *arguments]
        subprocess.run(command, cwd=self._folder, user=self._user, check=True, stdout=subprocess.DEVNULL)


@contextmanager
def postgresql():
    with tempfile.TemporaryDirectory() as folder:  # pytest's own folders are closed to other users
        server = PostgreSQL(Path(folder))
        server.start()
        try:
            yield server
        finally:
            server.crash()


@contextmanager
def chromium():
    """The system's if it has one, and else Playwright's."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find("chromium"), args=_QUIET)


if __name__ == "__main__":
    sys.exit(find(sys.argv[1]) is None)
