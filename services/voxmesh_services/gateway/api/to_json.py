"""The JSON values that several of OpenAI's APIs share in their replies."""

import base64

from voxmesh.errors import MeshError
from voxmesh.v1.types_pb2 import Finish, HeardToken, SkippedText, TokenLogprob
from voxmesh_services.gateway.api.bodies import Json


def to_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def error_body(error: MeshError) -> Json:
    kind = "server_error" if error.http_status >= 500 else "invalid_request_error"
    body = {"message": str(error), "type": kind, "param": None, "code": error.code.lower()}
    if error.reason:
        body["reason"] = error.reason.name.lower()
    return {"error": body}


def skipped_json(skipped: SkippedText) -> Json:
    return {"text": skipped.text, "reason": skipped.reason, "scripts": list(skipped.scripts)}


def unreadable_json(finish: Finish) -> Json:
    pieces = [
        {"media_index": piece.media_index, "start": piece.start_seconds, "end": piece.end_seconds}
        for piece in finish.unreadable
    ]
    return {"unreadable": pieces} if pieces else {}


def logprob_json(logprob: TokenLogprob) -> Json:
    return _token_json(logprob) | {"top_logprobs": [_token_json(candidate) for candidate in logprob.top]}


def _token_json(logprob: TokenLogprob) -> Json:
    token = logprob.token
    return {"token": token.decode(errors="backslashreplace"), "logprob": logprob.logprob, "bytes": list(token)}


def transcript_logprob_json(token: HeardToken) -> Json:
    return {"token": token.text, "logprob": token.logprob, "bytes": list(token.text.encode())}
