"""Who may use the HTTP port."""

import ipaddress
import re
from urllib.parse import urlsplit

from aiohttp import hdrs, web

from voxmesh.core.metrics import REFUSED
from voxmesh.core.settings import Settings
from voxmesh.errors import Forbidden, Unauthenticated
from voxmesh_services.gateway.api.client_secrets import PREFIX, ClientSecrets
from voxmesh_services.gateway.routing.api_keys import ApiKeys
from voxmesh_services.gateway.routing.callers import CALLER
from voxmesh_services.host.addresses import is_loopback
from voxmesh_services.host.rpc import bearer_key

KEY_PROTOCOL = re.compile(r"openai-insecure-api-key\.([^,\s]+)")  # a browser's WebSocket cannot send headers
CONTENT_SECURITY_POLICY = "default-src 'self'; img-src 'self' data:; media-src blob:; frame-ancestors 'none'"
OPEN_PATHS = ("/", "/healthz", "/readyz", "/openapi.json")
SECRET_PATHS = re.compile(r"/v1/realtime(/calls(/[^/]+/hangup)?)?")  # where a client secret serves as a key
SECRET_SESSION = "voxmesh.session"  # a request's key for the settings that its client secret holds


def _cannot_be_rebound(host: str) -> bool:
    """By DNS rebinding a foreign site can point its name at this machine, but not localhost or an IP address."""
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or name.endswith(".localhost") or bool(ipaddress.ip_address(name))
    except ValueError:
        return False


class AccessControl:
    def __init__(self, settings: Settings, keys: ApiKeys) -> None:
        self._keys = keys
        self.secrets = ClientSecrets(settings, self._keys)
        self._origins = {origin.rstrip("/").lower() for origin in settings.allowed_origins}
        self._hosts = {urlsplit(origin).netloc for origin in self._origins}
        self._local = is_loopback(settings.host)

    def check(self, request: web.Request) -> None:
        origin = request.headers.get(hdrs.ORIGIN, "")
        host = request.headers.get(hdrs.HOST, "").lower()
        trusted_host = self._keys.are_required or not host or host in self._hosts or _cannot_be_rebound(host)
        if origin:
            is_allowed = origin in self._origins or (trusted_host and origin.partition("://")[2] == host)
        else:  # a program, or a page's GET or HEAD
            is_allowed = trusted_host or not self._local or request.path in OPEN_PATHS
        if not is_allowed:
            REFUSED.labels("http", "origin").inc()
            refused = "pages of other sites" if origin else "without an API key, requests for another host name"
            raise Forbidden(f"{refused} may not use this mesh; list the site in --allowed-origins")
        if request.path in OPEN_PATHS or request.path.startswith("/playground/") or request.method == "OPTIONS":
            return
        try:
            self._authenticate(request)
        except Unauthenticated:
            REFUSED.labels("http", "key").inc()
            raise

    def _authenticate(self, request: web.Request) -> None:
        credentials = [request.headers.get(hdrs.AUTHORIZATION, "")]
        if offered := KEY_PROTOCOL.search(request.headers.get(hdrs.SEC_WEBSOCKET_PROTOCOL, "")):
            credentials.insert(0, f"Bearer {offered[1]}")
        if self._keys.are_required and any(map(self._keys.authenticate, credentials)):
            return
        secret = next((key for key in map(bearer_key, credentials) if key.startswith(PREFIX)), None)
        if secret and SECRET_PATHS.fullmatch(request.path):
            caller, request[SECRET_SESSION] = self.secrets.verify(secret)
            CALLER.set(caller)
        elif self._keys.are_required:
            raise Unauthenticated("the API key is missing or wrong; send it as `Authorization: Bearer KEY`")

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        response.headers["X-Content-Type-Options"] = "nosniff"
        response.headers["Content-Security-Policy"] = CONTENT_SECURITY_POLICY
        if (origin := request.headers.get(hdrs.ORIGIN)) in self._origins:
            response.headers[hdrs.ACCESS_CONTROL_ALLOW_ORIGIN] = origin
            response.headers[hdrs.ACCESS_CONTROL_ALLOW_HEADERS] = "*, authorization"
            response.headers[hdrs.VARY] = hdrs.ORIGIN
