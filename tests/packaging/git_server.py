"""git's own HTTP backend on loopback, behind a password."""

import base64
import os
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

USER, PASSWORD = "robot", "s3cret $'\"/@%"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        authorization = self.headers.get("Authorization")
        self.server.authorizations.append(authorization)
        if authorization == "Basic " + base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode():
            reply = self._ask_git(body)
            status = b"404 Not Found" if reply.startswith(b"Status: 404") else b"200 OK"
        else:
            status, reply = b"401 Unauthorized", b'WWW-Authenticate: Basic realm="git"\r\n\r\n'
        self.wfile.write(b"HTTP/1.0 " + status + b"\r\n" + reply)

    def do_POST(self):
        self.do_GET()

    def _ask_git(self, body):
        path, _, query = self.path.partition("?")
        environment = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(self.server.top),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": self.headers.get("Git-Protocol", ""),
            "REQUEST_METHOD": self.command,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            "HTTP_CONTENT_ENCODING": self.headers.get("Content-Encoding", ""),
        }
        return subprocess.run(
            ["git", "http-backend"], env=environment, input=body, capture_output=True
        ).stdout


@contextmanager
def serve(top):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.top, server.authorizations = top, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
