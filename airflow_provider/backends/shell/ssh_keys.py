"""The private keys to offer a host, in order."""

import copy
import io
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import paramiko
from cryptography.exceptions import InvalidTag, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from airflow_provider.backends.shell.known_hosts import parse_known_hosts
from airflow_provider.backends.shell.ssh_route import Hop
from airflow_provider.backends.shell.ssh_settings import SshSettings
from airflow_provider.job.errors import Refused

_DEFAULT_FILES = ("~/.ssh/id_ed25519", "~/.ssh/id_ecdsa", "~/.ssh/id_rsa")
_CERTIFICATE_SUFFIX = "-cert.pub"

Offer = tuple[str, paramiko.PKey]
"""A key, after the name that a message may call it."""


class _UnusableKey(Exception):
    """Completes "Cannot use the key: ...", and never quotes it."""


class Keyring:
    """The connection's own keys must load. Keys that were merely found are passed over if they do not."""

    def __init__(self, settings: SshSettings) -> None:
        self._settings = settings
        # As in the SSH provider, the password doubles as the passphrase.
        self._passphrase = settings.private_key_passphrase or settings.password
        self._agent: paramiko.Agent | None = None
        self.passed_over: dict[str, str] = {}
        self._pasted = self._own("private_key", settings.private_key) if settings.private_key else None
        self._path = _private_path(settings.key_file) if settings.key_file else None
        self._from_file = self._own(f"key_file {self._path}", self._path) if self._path else None

    def offers(self, hop: Hop) -> Iterator[Offer]:
        """Lazy, because decrypting a key is slow and the first one usually opens the door."""
        if self._pasted:
            yield from _with_certificates(self._pasted, hop, None)
        if self._from_file:
            yield from _with_certificates(self._from_file, hop, self._path)
        for path in hop.identity_files:
            yield from self._found(path, hop)
        if self._settings.allow_agent:
            yield from self._from_agent(hop)
        if self._settings.look_for_keys and not hop.identity_files:
            for path in (Path(name).expanduser() for name in _DEFAULT_FILES):
                yield from self._found(path, hop)

    def close(self) -> None:
        if self._agent:
            self._agent.close()

    def _own(self, name: str, source: str | Path) -> Offer:
        try:
            return name, _load(source, self._passphrase)
        except _UnusableKey as error:
            raise Refused(f"Cannot use the connection's {name}: {error}.") from None

    def _found(self, path: Path, hop: Hop) -> Iterator[Offer]:
        try:
            if path != self._path and path.exists():
                yield from _with_certificates((str(path), _load(path, self._passphrase)), hop, path)
        except (_UnusableKey, PermissionError) as error:
            self.passed_over[str(path)] = str(error)

    def _from_agent(self, hop: Hop) -> Iterator[Offer]:
        try:
            self._agent = self._agent or paramiko.Agent()
        except (paramiko.SSHException, OSError) as error:
            self.passed_over["ssh-agent"] = str(error)
            return
        configured = {blob for path in hop.identity_files for blob in _public_blobs(path)}
        for held in sorted(self._agent.get_keys(), key=lambda key: key.asbytes() not in configured):
            if held.asbytes() in configured or not (hop.identities_only and hop.identity_files):
                # With an inner key, paramiko sends a certificate's bare key under the certificate's name.
                key = paramiko.AgentKey(self._agent, held.blob)
                key.inner_key = None  # type: ignore[attr-defined]
                yield "ssh-agent", key


def _private_path(key_file: str) -> Path:
    """The SSH provider also takes the certificate's path for the key's."""
    name = key_file.removesuffix(_CERTIFICATE_SUFFIX)
    return Path(name).expanduser() if name.startswith("~/") else Path(name)


def _public_blobs(path: Path) -> list[bytes]:
    public = path if path.suffix == ".pub" else Path(f"{path}.pub")
    try:
        return [key.blob for key in parse_known_hosts(public.read_text(errors="replace"))]
    except OSError:
        return []


def _with_certificates(offer: Offer, hop: Hop, path: Path | None) -> Iterator[Offer]:
    name, key = offer
    beside = [Path(f"{path}{_CERTIFICATE_SUFFIX}")] if path else []
    for certificate in dict.fromkeys([*hop.certificate_files, *beside]):
        with suppress(OSError, ValueError, paramiko.SSHException):  # Absent, or for another kind of key.
            certified = copy.copy(key)
            certified.load_certificate(certificate.read_text())
            yield f"{name} with {certificate}", certified
    yield offer


def _load(source: str | Path, passphrase: str | None) -> paramiko.PKey:
    try:
        data = source.read_bytes() if isinstance(source, Path) else source.encode()
    except OSError as error:
        raise _UnusableKey(f"{error.strerror}. It must be readable on every worker and triggerer") from None
    key = _decrypt(data, passphrase)
    if isinstance(key, rsa.RSAPrivateKey):
        return paramiko.RSAKey(key=key)
    if isinstance(key, ec.EllipticCurvePrivateKey) and isinstance(
        key.curve, ec.SECP256R1 | ec.SECP384R1 | ec.SECP521R1
    ):
        return paramiko.ECDSAKey(vals=(key, key.public_key()))
    if isinstance(key, ed25519.Ed25519PrivateKey):
        plain = key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH, serialization.NoEncryption()
        )
        return paramiko.Ed25519Key(file_obj=io.StringIO(plain.decode()))
    raise _UnusableKey("only Ed25519, ECDSA and RSA keys are supported")


def _decrypt(data: bytes, passphrase: str | None) -> object:
    # paramiko's own readers lack PKCS #8, and can mistake one type of key for another.
    openssh = b"BEGIN OPENSSH PRIVATE KEY" in data
    load = serialization.load_ssh_private_key if openssh else serialization.load_pem_private_key
    # Validating an RSA key takes longer than a whole login, and guards only against a stranger's key.
    try:
        return load(data, None, unsafe_skip_rsa_key_validation=True)
    except TypeError:
        if not passphrase:
            raise _UnusableKey("it is encrypted. Set private_key_passphrase") from None
    except (ValueError, UnsupportedAlgorithm):
        raise _UnusableKey(
            "it is not a private key in OpenSSH or PEM format. Give all of it, from BEGIN to END"
        ) from None
    try:
        return load(data, passphrase.encode(), unsafe_skip_rsa_key_validation=True)
    except (ValueError, InvalidTag):
        raise _UnusableKey("the passphrase does not open it. Correct private_key_passphrase") from None
    except UnsupportedAlgorithm as error:
        raise _UnusableKey(str(error)) from None
