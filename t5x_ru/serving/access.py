"""Decides who may use the server, and keeps their texts out of its log."""

import hmac
import ipaddress
import logging
import traceback

from fastapi import Request

from t5x_ru.serving.limits import Refusal

log = logging.getLogger(__name__)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def require_access(request: Request, api_key: str | None, is_local: bool) -> None:
    """Requires the key, if there is one. Without it, no other site's page may use a browser to get in."""
    if api_key:
        given = request.headers.get("authorization", "")
        if not hmac.compare_digest(given.encode(), f"Bearer {api_key}".encode()):
            raise Refusal(401, "Give the server's key in the header Authorization: Bearer KEY.")
        return
    origin, host = request.headers.get("origin"), request.headers.get("host", "")
    is_rebound = is_local and not is_loopback(host.rpartition(":")[0].strip("[]") or host)
    if is_rebound:
        raise Refusal(
            403, "Without an API key, the Host header must name this machine, as in localhost:8000."
        )
    if origin and origin.partition("://")[2] != host:
        raise Refusal(403, "Without an API key, only this server's own page and programs may call it.")


def log_failure(subject: str, error: Exception) -> None:
    """Logs where an error arose, but not its message, which may quote a text."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    log.error("%s failed with %s:\n%s", subject, type(error).__name__, frames)
