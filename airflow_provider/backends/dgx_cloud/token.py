"""A bearer token, and how long to use it."""

import base64
import json
import math
import time
from dataclasses import dataclass, field

from airflow_provider.backends.dgx_cloud.replies import Json
from airflow_provider.job.errors import Outage

_MARGIN_SECONDS = 60


@dataclass(frozen=True)
class Token:
    text: str = field(repr=False)
    renew_at: float

    @property
    def is_fresh(self) -> bool:
        return time.time() < self.renew_at


def read_token(body: Json) -> Token:
    text = body.get("accessToken") or body.get("access_token")
    if not isinstance(text, str) or not text.isprintable():
        raise Outage("The login's answer holds no token. If it lasts, check the connection's host.")
    stated = body.get("expiresIn") or body.get("expires_in")
    lifetime = stated if isinstance(stated, int) else _claimed_lifetime(text)
    return Token(text, time.time() + lifetime - min(_MARGIN_SECONDS, lifetime / 2))


def _claimed_lifetime(jwt: str) -> float:
    """By the issuer's clock where it can be, since ours may differ. Without a claim, a 401 ends it."""
    try:
        claims = json.loads(base64.urlsafe_b64decode(jwt.split(".")[1] + "=="))
        return float(claims["exp"] - claims.get("iat", time.time()))
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        return math.inf
