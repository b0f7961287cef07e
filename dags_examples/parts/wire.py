"""JSON over HTTP between the members of a group, at the addresses that the group gives them."""

import json
import os
from http import HTTPStatus
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def address_of(member):
    return os.environ[f"JOB_HOST_{member}"], int(os.environ[f"JOB_PORT_{member}"])


def serve(member, answer):
    """Answer a POST of a list with `answer` of each item, and a GET with "ok"."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(HTTPStatus.OK, "ok")

        def do_POST(self):
            try:
                items = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                self.reply(HTTPStatus.OK, [answer(item) for item in items])
            except (ArithmeticError, SyntaxError, TypeError, ValueError) as error:
                self.reply(HTTPStatus.BAD_REQUEST, str(error))

        def reply(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    ThreadingHTTPServer(address_of(member), Handler).serve_forever()


def ask(member, items):
    connection = HTTPConnection(*address_of(member), timeout=60)
    connection.request("POST", "/", json.dumps(items))
    with connection.getresponse() as response:
        body = json.load(response)
    if response.status != HTTPStatus.OK:
        raise ValueError(f"{member} refused the request: {body}")
    return body
