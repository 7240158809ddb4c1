"""Who may use the HTTP port."""

import ipaddress
from urllib.parse import urlsplit

from aiohttp import hdrs, web

from voxmesh.core.metrics import REFUSED
from voxmesh.core.settings import Settings
from voxmesh.errors import Forbidden, Unauthenticated
from voxmesh_services.gateway.api.client_secrets import PREFIX, ClientSecrets
from voxmesh_services.host.rpc import has_bearer_key

KEY_PROTOCOL = "openai-insecure-api-key."  # a browser's WebSocket cannot send headers
CONTENT_SECURITY_POLICY = "default-src 'self'; img-src 'self' data:; media-src blob:; frame-ancestors 'none'"
OPEN_PATHS = ("/", "/healthz", "/readyz", "/openapi.json")
SECRET_SESSION = "voxmesh.session"  # a request's key for the settings that its client secret holds


def _cannot_be_rebound(host: str) -> bool:
    """By DNS rebinding a foreign site can point its name at this machine, but not localhost or an IP address."""
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or name.endswith(".localhost") or bool(ipaddress.ip_address(name))
    except ValueError:
        return False


class AccessControl:
    def __init__(self, settings: Settings) -> None:
        self._key = settings.api_key
        self.secrets = ClientSecrets(settings)
        self._origins = {origin.rstrip("/").lower() for origin in settings.allowed_origins}
        self._hosts = {urlsplit(origin).netloc for origin in self._origins}
        self._local = settings.host in ("localhost", "::1") or settings.host.startswith("127.")

    def check(self, request: web.Request) -> None:
        origin = request.headers.get(hdrs.ORIGIN, "")
        host = request.headers.get(hdrs.HOST, "").lower()
        trusted_host = bool(self._key) or not host or host in self._hosts or _cannot_be_rebound(host)
        if origin:
            is_allowed = origin in self._origins or (trusted_host and origin.partition("://")[2] == host)
        else:  # a program, or a page's GET
            is_allowed = trusted_host or not self._local or request.method != "GET" or request.path in OPEN_PATHS
        if not is_allowed:
            REFUSED.labels("http", "origin").inc()
            raise Forbidden("pages of other sites may not use this mesh; list the site in --allowed-origins")
        if request.path in OPEN_PATHS or request.path.startswith("/playground/") or request.method == "OPTIONS":
            return
        try:
            self._authenticate(request)
        except Unauthenticated:
            REFUSED.labels("http", "key").inc()
            raise

    def _authenticate(self, request: web.Request) -> None:
        protocols = request.headers.get(hdrs.SEC_WEBSOCKET_PROTOCOL, "").split(",")
        credentials = [protocol.strip().replace(KEY_PROTOCOL, "Bearer ", 1) for protocol in protocols]
        credentials.append(request.headers.get(hdrs.AUTHORIZATION, ""))
        if self._key and any(has_bearer_key(self._key, credential) for credential in credentials):
            return
        secret = next((credential for credential in credentials if credential.startswith(f"Bearer {PREFIX}")), None)
        if secret and request.path == "/v1/realtime":
            request[SECRET_SESSION] = self.secrets.session_of(secret.removeprefix("Bearer "))
        elif self._key:
            raise Unauthenticated("the API key is missing or wrong; send it as `Authorization: Bearer KEY`")

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        response.headers["X-Content-Type-Options"] = "nosniff"
        response.headers["Content-Security-Policy"] = CONTENT_SECURITY_POLICY
        if (origin := request.headers.get(hdrs.ORIGIN)) in self._origins:
            response.headers[hdrs.ACCESS_CONTROL_ALLOW_ORIGIN] = origin
            response.headers[hdrs.ACCESS_CONTROL_ALLOW_HEADERS] = "*, authorization"
            response.headers[hdrs.VARY] = hdrs.ORIGIN
