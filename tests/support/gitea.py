"""A real Gitea on loopback. A conftest imports the fixtures `gitea_server` and `gitea`.

Each test gets a private repository of the organisation `acme`. `author` and `bot` may write to
it, and `stranger` may only read. Holon is given the token of `bot`.
"""

import base64
import itertools
import os
import subprocess
import time

import httpx
import pytest

from holon_bus.local.config_files import set_profile, set_setting
from holon_bus.server.embedded_config import HOST, free_port
from support.needs import require

PASSWORD = "only-for-tests-1"
CONFIG = """\
WORK_PATH = {folder}
I_AM_BEING_UNSAFE_RUNNING_AS_ROOT = {is_root}
[server]
HTTP_ADDR = {host}
HTTP_PORT = {port}
ROOT_URL = http://{host}:{port}/
DISABLE_SSH = true
OFFLINE_MODE = true
[database]
DB_TYPE = sqlite3
SQLITE_JOURNAL_MODE = WAL
SQLITE_TIMEOUT = 60000
[security]
INSTALL_LOCK = true
[webhook]
ALLOWED_HOST_LIST = loopback
DELIVER_TIMEOUT = 60
[indexer]
ISSUE_INDEXER_TYPE = db
[actions]
ENABLED = false
[cron.update_checker]
ENABLED = false
[log]
LEVEL = Warn
"""
_numbers = itertools.count(1)


def until(check, what):
    deadline = time.monotonic() + 90
    while not (value := check()):
        assert time.monotonic() < deadline, f"Gitea: {what}"
        time.sleep(0.05)
    return value


class GiteaServer:
    def __init__(self, folder):
        program = require("gitea")
        port, config = free_port(HOST), folder / "app.ini"
        is_root = str(os.geteuid() == 0).lower()
        config.write_text(CONFIG.format(folder=folder, host=HOST, port=port, is_root=is_root))
        self._command, self._log = [program, "--config", config], folder / "gitea.log"
        self._options = {"env": {"PATH": os.environ["PATH"], "HOME": folder}, "cwd": folder}
        self.url, self.tokens = f"http://{HOST}:{port}", {}

    def __enter__(self):
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [*self._command, "web"], stdout=log, stderr=log, **self._options
            )
        self.http = httpx.Client(base_url=f"{self.url}/api/v1", timeout=90, trust_env=False)
        try:
            until(self._answers, "it did not start")
            self._add_people()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.http.close()
        self._process.kill()
        self._process.wait()

    def send(self, method, path, body=None, by="admin"):
        headers = {"Authorization": f"token {self.tokens[by]}"}
        return self.http.request(method, path, json=body, headers=headers)

    def api(self, method, path, body=None, by="admin"):
        reply = self.send(method, path, body, by)
        assert reply.is_success, (method, path, reply.status_code, reply.text)
        return reply.json() if reply.content else None

    def _answers(self):
        assert self._process.poll() is None, self._log.read_text()
        try:
            return self.http.get("/version").is_success
        except httpx.TransportError:
            return False

    def _add_people(self):
        create = ["admin", "user", "create", "--admin", "--must-change-password=false"]
        create += ["--username", "keeper", "--email", "keeper@example.com", "--password", PASSWORD]
        subprocess.run([*self._command, *create], check=True, capture_output=True, **self._options)
        self.tokens["admin"] = self._new_token("keeper")
        for name in ("author", "bot", "stranger"):
            user = {"username": name, "email": f"{name}@example.com", "password": PASSWORD}
            self.api("POST", "/admin/users", user | {"must_change_password": False})
            self.tokens[name] = self._new_token(name)
        self.api("POST", "/orgs", {"username": "acme"})

    def _new_token(self, name):
        wanted = {"name": "tests", "scopes": ["all"]}
        reply = self.http.post(f"/users/{name}/tokens", json=wanted, auth=(name, PASSWORD))
        return reply.raise_for_status().json()["sha1"]


class Gitea:
    """One repository, and what its people do there."""

    def __init__(self, server):
        self.server, self.url, self.token = server, server.url, server.tokens["bot"]
        short = f"api{next(_numbers)}"
        self.name = f"acme/{short}"
        wanted = {"name": short, "private": True, "auto_init": True, "default_branch": "main"}
        server.api("POST", "/orgs/acme/repos", wanted)
        for name, permission in (("author", "write"), ("bot", "write"), ("stranger", "read")):
            self.api("PUT", f"/collaborators/{name}", {"permission": permission}, by="admin")

    def api(self, method, path, body=None, by="author"):
        """Call a route of this repository."""
        return self.server.api(method, f"/repos/{self.name}{path}", body, by)

    def configure(self, home, poll_seconds=0.2):
        """Give Holon its token. The server's address goes in a source."""
        set_setting(home, "gitea.poll_seconds", poll_seconds)
        set_profile(home, "gitea", self.token)

    def resource(self, number):
        return f"gitea:{self.name}#{number}"

    def add_hook(self, url, secret):
        events = ["push", "release", "status", "issues", "issue_comment", "pull_request"]
        config = {"url": url, "content_type": "json", "secret": secret}
        hook = {"type": "gitea", "active": True, "events": events, "config": config}
        return self.api("POST", "/hooks", hook, by="admin")["id"]

    def head(self, branch):
        """Return the branch's commit, or None."""
        reply = self.server.send("GET", f"/repos/{self.name}/git/refs/heads/{branch}")
        refs = reply.json() if reply.is_success else []
        return next((r["object"]["sha"] for r in refs if r["ref"] == f"refs/heads/{branch}"), None)

    def commit(self, branch, files):
        """Commit to a branch, which starts from main if it is new."""
        base = branch if self.head(branch) else "main"
        known = {entry["path"]: entry["sha"] for entry in self.api("GET", f"/contents?ref={base}")}
        changes = [
            {"path": path, "content": base64.b64encode(text.encode()).decode()}
            | (
                {"operation": "update", "sha": known[path]}
                if path in known
                else {"operation": "create"}
            )
            for path, text in files.items()
        ]
        body = {"branch": base, "new_branch": branch, "message": branch, "files": changes}
        return self.api("POST", "/contents", body)["commit"]["sha"]

    def open_issue(self, title="It breaks", body="", by="author"):
        return self.api("POST", "/issues", {"title": title, "body": body}, by)["number"]

    def open_pull(self, branch, files=None, *, draft=False, title=None, body="", by="author"):
        if not self.head(branch):
            self.commit(branch, files or {branch: "text"})
        title = ("WIP: " if draft else "") + (title or branch)
        pull = {"head": branch, "base": "main", "title": title, "body": body}
        return self.api("POST", "/pulls", pull, by)["number"]

    def pull(self, number):
        return self.api("GET", f"/pulls/{number}")

    def reviews(self, number):
        return self.api("GET", f"/pulls/{number}/reviews")

    def comment(self, number, body, by="author"):
        return self.api("POST", f"/issues/{number}/comments", {"body": body}, by)

    def review(self, number, body="Looked.", event="COMMENT", comments=(), by="admin"):
        review = {"body": body, "event": event, "comments": list(comments)}
        return self.api("POST", f"/pulls/{number}/reviews", review, by)

    def status(self, sha, state="success", context="tests"):
        return self.api("POST", f"/statuses/{sha}", {"state": state, "context": context})

    def close(self, number):
        self.api("PATCH", f"/issues/{number}", {"state": "closed"})

    def merge(self, number):
        """Gitea answers 405 until it has checked for conflicts."""
        path = f"/repos/{self.name}/pulls/{number}/merge"
        until(lambda: self.server.send("POST", path, {"Do": "merge"}).is_success, "no merge")


@pytest.fixture(scope="session")
def gitea_server(tmp_path_factory):
    with GiteaServer(tmp_path_factory.mktemp("gitea")) as server:
        yield server


@pytest.fixture
def gitea(gitea_server):
    return Gitea(gitea_server)
