"""Short-lived keys that open Realtime sessions and nothing else, so that a web page never holds the API key."""

import secrets
import time

from itsdangerous import BadData, URLSafeSerializer

from voxmesh.core.limits import check_size
from voxmesh.core.settings import Settings
from voxmesh.errors import Unauthenticated
from voxmesh_services.gateway.api.bodies import Json

PREFIX = "ek_"
MAX_SECRET_CHARACTERS = 32_000


class ClientSecrets:
    """A secret holds its session's settings and is signed, so every gateway with the same mesh secret takes it.

    The API key alone is never the signing key: a page could then guess a weak one offline.
    """

    def __init__(self, settings: Settings) -> None:
        signing_key = f"{settings.mesh_secret or secrets.token_hex()}\n{settings.api_key}"
        self._serializer = URLSafeSerializer(signing_key, salt="client secret")

    def issue(self, session: Json, expires_at: int) -> str:
        secret = PREFIX + self._serializer.dumps([expires_at, secrets.token_hex(8), session])
        check_size("the session, compressed into a secret,", len(secret), MAX_SECRET_CHARACTERS, "characters")
        return secret

    def session_of(self, secret: str) -> Json:
        try:
            expires_at, _, session = self._serializer.loads(secret.removeprefix(PREFIX))
        except (BadData, UnicodeError):
            raise Unauthenticated("the client secret was not made by this mesh, or before it restarted") from None
        if time.time() > expires_at:
            raise Unauthenticated("the client secret has expired")
        return session
