"""The one key that a dev space admits."""

import os
from dataclasses import dataclass
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import load_ssh_public_key

from airflow_provider.job.errors import InvalidJob

_USUAL_NAMES = ("id_ed25519", "id_ecdsa", "id_rsa", "id_ed25519_sk", "id_ecdsa_sk")


@dataclass(frozen=True)
class UserKey:
    public: str
    # The public file stands in for a private key that only an agent holds.
    identity: Path


def find_key(given: str | None) -> UserKey:
    """`given` is either half of a pair. The private half is never read."""
    if given:
        # Path.expanduser raises for an unknown user.
        return _read(Path(os.path.expanduser(given.removesuffix(".pub") + ".pub")).absolute())  # noqa: PTH111
    for name in _USUAL_NAMES:
        if (path := Path.home() / ".ssh" / f"{name}.pub").exists():
            return _read(path)
    raise InvalidJob(
        "There is no key in ~/.ssh. Name one with --key, or make one with: ssh-keygen -t ed25519"
    )


def _read(path: Path) -> UserKey:
    private = path.with_suffix("")
    try:
        public = " ".join(path.read_text("utf-8-sig").split()[:2])
        load_ssh_public_key(public.encode())
    except OSError as error:
        raise InvalidJob(
            f"--key: cannot read {path}: {error.strerror}. `ssh-keygen -y -f KEY` prints a key's public half."
        ) from None
    except (ValueError, UnsupportedAlgorithm):
        raise InvalidJob(
            f"--key: {path} is no public key of OpenSSH, such as 'ssh-ed25519 AAAA...'."
        ) from None
    if "-cert-" in public:
        raise InvalidJob(f"--key: {path} is a certificate. Name the key that it was made for.")
    return UserKey(public, private if private.exists() else path)
