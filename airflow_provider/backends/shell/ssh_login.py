"""Log in to one hop. Each credential is tried once, so that a wrong one cannot lock the account."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice

import paramiko

from airflow_provider.backends.shell.ssh_keys import Keyring
from airflow_provider.backends.shell.ssh_route import Hop
from airflow_provider.backends.shell.ssh_transport import BROKEN, Transport
from airflow_provider.job.errors import Outage, Refused

# sshd hangs up at the sixth failure by default, and the password has yet to get its turn.
_KEYS_BEFORE_PASSWORD = 4

_SECOND_FACTOR = (
    "It asks for a second factor, which a task cannot give. Use an account without one, or leave the host "
    "empty and set command_prefix to an `ssh` command that shares an open control master."
)


class Login:
    def __init__(self, transport: Transport, hop: Hop, keyring: Keyring, password: str | None) -> None:
        self._transport = transport
        self._hop = hop
        self._keyring = keyring
        self._password = password
        self._tried: list[str] = []
        self._methods: Sequence[str] = ("publickey", "password")
        self._wants_more = False
        self._password_sent = False

    def perform(self) -> None:
        if not (self._with_keys() or self._with_password()):
            raise self._refusal()

    def _with_keys(self) -> bool:
        offers = islice(self._keyring.offers(self._hop), _KEYS_BEFORE_PASSWORD if self._password else None)
        for name, key in offers:
            if self._attempt(name, partial(self._transport.auth_publickey, self._hop.user, key)):
                return True
            if "publickey" not in self._methods:
                break
        return False

    def _with_password(self) -> bool:
        if not self._password:
            return False
        transport, user = self._transport, self._hop.user
        if "password" in self._methods:
            send = partial(transport.auth_password, user, self._password, fallback=False)
            if self._attempt("the password", send):
                return True
            if "password" in self._methods or self._wants_more:
                return False
        prompted = partial(transport.auth_interactive, user, self._answer)
        return "keyboard-interactive" in self._methods and self._attempt("the password", prompted)

    def _answer(self, title: str, instructions: str, prompts: Sequence[tuple[str, bool]]) -> list[str]:
        if not prompts:
            return []
        if self._password_sent or len(prompts) > 1:
            self._wants_more = True
            raise self._refusal()
        self._password_sent = True
        return [self._password or ""]

    def _attempt(self, name: str, send: Callable[[], Sequence[str]]) -> bool:
        self._tried.append(name)
        started = time.monotonic()
        try:
            self._methods = send()
        except paramiko.BadAuthenticationType as error:
            self._methods = error.allowed_types
        except BROKEN as error:
            self._raise_unless_rejected(error, time.monotonic() - started)
        else:
            self._wants_more = not self._transport.is_authenticated()
        return self._transport.is_authenticated()

    def _raise_unless_rejected(self, error: Exception, waited: float) -> None:
        """paramiko raises one exception for a rejection, a time-out and a lost connection alike."""
        transport = self._transport
        if "authentication failures" in transport.farewell.lower():
            raise self._refusal() from None
        if not transport.is_active() or not isinstance(error, paramiko.AuthenticationException):
            cause = transport.farewell or ("" if "Authentication failed" in str(error) else str(error))
            raise Outage(
                f"The connection to {self._hop} was lost while logging in. {cause}".strip()
            ) from None
        if waited >= (transport.auth_timeout or 0):
            raise Outage(f"{self._hop} did not answer the login in {waited:.0f} seconds.") from None

    def _refusal(self) -> Refused:
        tried = ", ".join(dict.fromkeys(self._tried)) or "nothing, as no key or password was found"
        fix = "Check the connection's login, and its password, key_file or private_key."
        notes = [f"Could not use {name}: {why}." for name, why in self._keyring.passed_over.items()]
        if self._password and not {"password", "keyboard-interactive"}.intersection(self._methods):
            notes.append("It takes no passwords.")
        advice = " ".join([*notes, _SECOND_FACTOR if self._wants_more else fix])
        return Refused(f"{self._hop} refused the login. Tried {tried}. {advice}")
