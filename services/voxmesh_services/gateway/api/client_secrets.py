"""Short-lived keys that open Realtime sessions and nothing else, so that a web page never holds the API key."""

import base64
import hashlib
import json
import secrets
import time
import zlib
from dataclasses import replace

from cryptography.fernet import Fernet, InvalidToken

from voxmesh.core.limits import MAX_PROMPT_CHARACTERS, check_size
from voxmesh.core.settings import Settings
from voxmesh.errors import Unauthenticated
from voxmesh_services.gateway.api.bodies import Json
from voxmesh_services.gateway.routing.api_keys import ApiKeys
from voxmesh_services.gateway.routing.callers import CALLER, Caller

PREFIX = "ek_"
MAX_SECRET_CHARACTERS = 32_000


class ClientSecrets:
    """A secret holds its session's settings, so every gateway with the same mesh secret takes it.

    It is encrypted and authenticated, so the page can neither read nor change them. The API key alone is never the
    encryption key: a page could then guess a weak one offline.
    """

    def __init__(self, settings: Settings, keys: ApiKeys) -> None:
        self._keys = keys
        master_key = f"{settings.mesh_secret or secrets.token_hex()}\n{settings.api_key}"
        self._cipher = Fernet(base64.urlsafe_b64encode(hashlib.sha256(f"client secret:{master_key}".encode()).digest()))

    def issue(self, session: Json, expires_at: int) -> str:
        text = json.dumps([expires_at, CALLER.get().key_digest, secrets.token_hex(8), session], ensure_ascii=False)
        check_size("a secret's session", len(text), MAX_PROMPT_CHARACTERS, "characters")
        # A browser sends the secret as a WebSocket subprotocol, which may not hold base64's padding.
        secret = PREFIX + self._cipher.encrypt(zlib.compress(text.encode())).decode().rstrip("=")
        check_size("the session, compressed into a secret,", len(secret), MAX_SECRET_CHARACTERS, "characters")
        return secret

    def verify(self, secret: str) -> tuple[Caller, Json]:
        """Return the caller that made the secret, and its session."""
        token = secret.removeprefix(PREFIX)
        try:
            compressed = self._cipher.decrypt(token + "=" * (-len(token) % 4))
        except (InvalidToken, ValueError):
            raise Unauthenticated("the client secret was not made by this mesh, or before it restarted") from None
        expires_at, key_digest, secret_id, session = json.loads(zlib.decompress(compressed))
        if time.time() > expires_at:
            raise Unauthenticated("the client secret has expired")
        if (caller := self._keys.find(key_digest)) is None:
            raise Unauthenticated("the API key that made the client secret has been revoked")
        return replace(caller, secret_id=secret_id, secret_voice=session.get("voice", "")), session
