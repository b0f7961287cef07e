"""Calls to Run:ai: logging in, backing off and paging."""

import os
import random
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import requests

from airflow_provider.backends.dgx_cloud import replies
from airflow_provider.backends.dgx_cloud.replies import Json, Rejected
from airflow_provider.backends.dgx_cloud.session import open_session
from airflow_provider.backends.dgx_cloud.settings import Login
from airflow_provider.backends.dgx_cloud.token import Token, read_token
from airflow_provider.job.errors import Outage, Refused

TIMEOUTS = (10, 60)
PAUSES = (0.25, 0.5, 1.0)
PAGE_SIZE = 500
# A longer Retry-After is not slept through: calls fail as an outage until it has passed.
_LONGEST_PAUSE = 10.0
_LONGEST_SILENCE = 300.0


class Client:
    def __init__(self, login: Login) -> None:
        self.url = login.url
        self._login = login
        self._session = open_session(login.ca_cert)
        self._token: Token | None = None
        self._token_lock = threading.Lock()
        self._silent_until = 0.0

    def get(self, path: str, *required: str, params: Mapping[str, object] | None = None) -> Json:
        return replies.content(self.send("GET", f"{self.url}/api/v1{path}", params=params), *required)

    def find(self, path: str, *required: str) -> Json | None:
        try:
            return self.get(path, *required)
        except Rejected as error:
            if error.status == 404:
                return None
            raise

    def items(self, path: str, key: str, **params: object) -> Iterator[Json]:
        offset = 0
        while True:
            page = self.get(path, key, params={**params, "limit": PAGE_SIZE, "offset": offset})
            yield from page[key] or ()
            if not page[key] or (page.get("next") or 0) <= offset:
                return
            offset = page["next"]

    def create(self, path: str, body: Json, *required: str, hidden: Sequence[str] = ()) -> Json:
        url = f"{self.url}/api/v1{path}"
        return replies.content(self.send("POST", url, hidden=hidden, json=body), *required)

    def delete(self, path: str) -> None:
        try:
            self.send("DELETE", f"{self.url}/api/v1{path}")
        except Rejected as error:
            if error.status != 404:
                raise

    def send(self, method: str, url: str, hidden: Sequence[str] = (), **options: Any) -> requests.Response:
        call = partial(self._persist, method, url, is_repeatable=method != "POST", **options)
        token = self._current_token()
        reply = call(auth=_bearer(token))
        if reply.status_code == 401:
            reply = call(auth=_bearer(token := self._current_token(refused=token)))
        if reply.status_code >= 300:
            raise replies.failure(reply, [*hidden, token.text])
        return reply

    def _current_token(self, refused: Token | None = None) -> Token:
        with self._token_lock:
            if self._token is None or self._token is refused or not self._token.is_fresh:
                self._token = None
                self._token = self._log_in()
            return self._token

    def _log_in(self) -> Token:
        name, secret, grant = self._login.client_id, self._login.client_secret, "client_credentials"
        post = partial(self._persist, "POST", is_repeatable=True)
        body = {"grantType": grant, "clientID": name, "clientSecret": secret}
        reply = post(f"{self.url}/api/v1/token", json=body)
        if reply.status_code in (404, 410):
            form = {"grant_type": grant, "client_id": name, "client_secret": secret}
            reply = post(f"{self.url}/api/v2/token", data=form)
        if reply.status_code in (400, 401, 403):
            raise Refused(
                f"{self.url} refused the application {name!r}. Correct the connection's login (client id) "
                "and password (client secret)."
            )
        if reply.status_code in (404, 405):
            raise Refused(
                f"{self.url} has no Run:ai API. Set the connection's host to the console's address."
            )
        if reply.status_code >= 300:
            raise replies.failure(reply, [secret])
        return read_token(replies.content(reply))

    def _persist(self, method: str, url: str, *, is_repeatable: bool, **options: Any) -> requests.Response:
        """Only a 429 proves that a request had no effect, so nothing else repeats a create."""
        if (left := self._silent_until - time.monotonic()) > 0:
            raise Outage(f"Run:ai asked for no calls in the next {left:.0f} seconds.")
        for pause in PAUSES:
            asked = 0.0
            try:
                reply = self._once(method, url, **options)
            except Outage as outage:
                if not is_repeatable or isinstance(outage.__cause__, requests.Timeout):
                    raise
            else:
                status, asked = reply.status_code, replies.retry_after(reply)
                if not (status == 429 or (is_repeatable and replies.is_passing(status))):
                    return reply
                if asked > _LONGEST_PAUSE:
                    self._silent_until = time.monotonic() + min(asked, _LONGEST_SILENCE)
                    return reply
            time.sleep(max(asked, pause * random.uniform(0.5, 1)))
        return self._once(method, url, **options)

    def _once(self, method: str, url: str, **options: Any) -> requests.Response:
        try:
            reply = self._session.request(method, url, timeout=TIMEOUTS, allow_redirects=False, **options)
            if reply.status_code >= 300:
                # Reading it frees the connection of a streamed call.
                _ = reply.content
        except requests.RequestException as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise Refused(
                    f"The certificate of {url} is not trusted. If a private authority signed it, set the "
                    f"connection's ca_cert. {error}"
                ) from None
            raise Outage(f"No answer to {method} {url}: {error}") from error
        return reply


def _bearer(token: Token) -> Callable[[requests.PreparedRequest], requests.PreparedRequest]:
    """As a plain header, it would lose to an entry in ~/.netrc."""

    def sign(request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers["Authorization"] = f"Bearer {token.text}"
        return request

    return sign


def client_for(login: Login) -> Client:
    return _client(login, os.getpid())


@cache
def _client(login: Login, process: int) -> Client:
    """A forked worker must not share its parent's sockets."""
    return Client(login)
