"""A model hub on loopback that serves local folders, for testing the real client against."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

COMMIT = "a" * 40


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlparse(self.path).path)
        self.server.requests.append((self.command, path))
        match = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(\w+)/([^/]+)/?(.*))?", path)
        folder = match and self.server.repos.get(match[1])
        if not folder:
            return self._reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        repo, action, revision, name = match.groups()
        if revision == "missing":
            return self._reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        commit = revision if revision and len(revision) == 40 else COMMIT
        if action == "resolve":
            content = (folder / name).read_bytes()
            return self._reply(200, content, {"ETag": _hash(content), "X-Repo-Commit": commit})
        listing = [
            {
                "type": "file",
                "path": str(p.relative_to(folder)),
                "size": p.stat().st_size,
                "oid": _hash(p.read_bytes()),
            }
            for p in folder.rglob("*.*")
        ]
        self._reply(
            200, json.dumps(listing if action == "tree" else {"id": repo, "sha": commit}).encode()
        )

    do_HEAD = do_GET

    def _reply(self, status, body, headers=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _hash(content):
    return hashlib.sha1(content).hexdigest()


@contextmanager
def serve(repos):
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.repos, server.requests = repos, []
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(
        target=server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True
    ).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
