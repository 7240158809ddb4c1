"""Short-lived keys that open Realtime sessions and nothing else, so that a web page never holds the API key."""

import hashlib
import json
import secrets
import time
import zlib
from dataclasses import replace

import numpy as np
from itsdangerous import BadData, Signer, base64_decode, base64_encode

from voxmesh.core.limits import MAX_PROMPT_CHARACTERS, check_size
from voxmesh.core.settings import Settings
from voxmesh.errors import Unauthenticated
from voxmesh_services.gateway.api.bodies import Json
from voxmesh_services.gateway.routing.api_keys import ApiKeys
from voxmesh_services.gateway.routing.callers import CALLER, Caller

PREFIX = "ek_"
MAX_SECRET_CHARACTERS = 32_000
NONCE_BYTES = 16


class ClientSecrets:
    """A secret holds its session's settings, so every gateway with the same mesh secret takes it.

    It is encrypted and then signed, so the page can neither read nor change them. The API key alone is never the
    signing key: a page could then guess a weak one offline.
    """

    def __init__(self, settings: Settings, keys: ApiKeys) -> None:
        self._keys = keys
        master_key = f"{settings.mesh_secret or secrets.token_hex()}\n{settings.api_key}"
        self._signer = Signer(master_key, salt="client secret", digest_method=hashlib.sha256)
        self._cipher_key = hashlib.sha256(f"cipher:{master_key}".encode()).digest()

    def issue(self, session: Json, expires_at: int) -> str:
        text = json.dumps([expires_at, CALLER.get().key_digest, session], ensure_ascii=False)
        check_size("a secret's session", len(text), MAX_PROMPT_CHARACTERS, "characters")
        nonce = secrets.token_bytes(NONCE_BYTES)
        encrypted = nonce + self._apply_cipher(nonce, zlib.compress(text.encode()))
        secret = PREFIX + self._signer.sign(base64_encode(encrypted)).decode()
        check_size("the session, compressed into a secret,", len(secret), MAX_SECRET_CHARACTERS, "characters")
        return secret

    def verify(self, secret: str) -> tuple[Caller, Json]:
        """Return the caller that made the secret, and its session."""
        try:
            encrypted = base64_decode(self._signer.unsign(secret.removeprefix(PREFIX)))
        except (BadData, UnicodeError):
            raise Unauthenticated("the client secret was not made by this mesh, or before it restarted") from None
        nonce = encrypted[:NONCE_BYTES]
        text = zlib.decompress(self._apply_cipher(nonce, encrypted[NONCE_BYTES:]))
        expires_at, key_digest, session = json.loads(text)
        if time.time() > expires_at:
            raise Unauthenticated("the client secret has expired")
        if (caller := self._keys.find(key_digest)) is None:
            raise Unauthenticated("the API key that made the client secret has been revoked")
        return replace(caller, secret_id=nonce.hex()), session

    def _apply_cipher(self, nonce: bytes, data: bytes) -> bytes:
        """Encrypt or decrypt, with SHAKE-256 of the key and the nonce as the key stream."""
        key_stream = hashlib.shake_256(self._cipher_key + nonce).digest(len(data))
        return (np.frombuffer(data, np.uint8) ^ np.frombuffer(key_stream, np.uint8)).tobytes()
