"""Who may ask: the request must name this machine, come from no other site, and hold the token."""

import hmac
import ipaddress
import re
import socket

import psutil
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from holon_gateways.http.errors import DELIVERY_PATHS, refusal
from holon_gateways.http.gateway import Gateway

OPEN_PATHS = {"/healthz"}
_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+?)\.?)(?::(\d{1,5}))?", re.ASCII)


class Guard:
    def __init__(self, app: ASGIApp, gateway: Gateway) -> None:
        self._app, self._token, self._lan = app, gateway.token.encode(), gateway.access == "lan"
        self._names = {"localhost", gateway.host.lower()}
        if self._lan:
            name = socket.gethostname().lower()
            short = name.partition(".")[0]
            self._names |= {name, short, f"{short}.local", socket.getfqdn().lower()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._objection(scope) or self._app)(scope, receive, send)

    def _objection(self, scope: Scope) -> Response | None:
        if DELIVERY_PATHS.match(scope["path"]):
            return None
        headers = Headers(scope=scope)
        # Any port will do for the Host, since a tunnel or a container changes it.
        if (port := self._port_if_ours(headers.get("host", ""))) is None:
            hint = "Use 127.0.0.1, or start Holon with `--access lan` and use this machine's name."
            return refusal("forbidden", "The Host header does not name this machine.", hint)
        for origin in headers.getlist("origin"):
            # A page on another port of this machine, such as a preview server, is another site.
            if self._port_if_ours(re.sub(r"^https?://", "", origin)) != port:
                hint = "Call the API from a program, or from Holon's own pages."
                return refusal("forbidden", "The Origin header names another site.", hint)
        if scope["path"] not in OPEN_PATHS and not self._holds_token(headers):
            hint = "Send `Authorization: Bearer TOKEN`. The home holds it, in `token`."
            challenge = {"WWW-Authenticate": "Bearer"}
            return refusal("unauthorized", "The token is missing or wrong.", hint, challenge)
        # Routes match the decoded path, where such an id would reach another route.
        if b"%2f" in scope["raw_path"].lower():
            return refusal("not_found", "No id has a slash in it.")
        return None

    def _holds_token(self, headers: Headers) -> bool:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        matches = hmac.compare_digest(token.strip().encode("latin-1"), self._token)
        return matches and scheme.lower() == "bearer" and bool(self._token)

    def _port_if_ours(self, authority: str) -> str | None:
        parts = _AUTHORITY.fullmatch(authority.lower())
        return (parts[3] or "") if parts and self._is_ours(parts[1] or parts[2]) else None

    def _is_ours(self, name: str) -> bool:
        if name in self._names:
            return True
        try:
            if ipaddress.ip_address(name).is_loopback:
                return True
        except ValueError:
            return False
        # Asked each time, since a laptop's addresses change.
        cards = psutil.net_if_addrs().values() if self._lan else ()
        return any(own.address.partition("%")[0] == name for card in cards for own in card)
