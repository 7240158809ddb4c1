"""/openapi.json, made from the routes and the models of their requests."""

import inspect
from collections.abc import Iterable
from importlib.metadata import version

from aiohttp import web
from pydantic.json_schema import models_json_schema

from voxmesh_services.gateway.api.bodies import Body, Json
from voxmesh_services.gateway.api.chat.requests import ChatBody
from voxmesh_services.gateway.api.realtime.requests import ClientEvent, ClientSecretBody, Session
from voxmesh_services.gateway.api.realtime.webrtc.calls import SDP, CallBody
from voxmesh_services.gateway.api.responses.requests import ResponseBody
from voxmesh_services.gateway.api.speech import SpeechBody
from voxmesh_services.gateway.api.speech_socket import SpeechStart, SpeechText
from voxmesh_services.gateway.api.transcriptions.form import TranscriptionBody
from voxmesh_services.gateway.api.voices import VoiceBody

BODIES: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/responses": ResponseBody,
    "/v1/audio/speech": SpeechBody,
    "/v1/audio/transcriptions": TranscriptionBody,
    "/v1/audio/translations": TranscriptionBody,
    "/v1/audio/voices": VoiceBody,
    "/v1/realtime/client_secrets": ClientSecretBody,
    "/v1/realtime/calls": CallBody,
}
FILE = {"type": "string", "format": "binary"}
JSON = "application/json"
FORM = "multipart/form-data"
MEDIA_TYPES: dict[type[Body], list[str]] = {TranscriptionBody: [FORM], CallBody: [FORM], VoiceBody: [FORM, JSON]}


def openapi_document(routes: Iterable[web.RouteDef]) -> Json:
    models: list[type[Body]] = [*BODIES.values(), ClientEvent, Session, SpeechStart, SpeechText]
    references, definitions = models_json_schema(
        [(model, "validation") for model in models], ref_template="#/components/schemas/{model}"
    )
    schemas = definitions["$defs"]
    form = schemas[TranscriptionBody.__name__]
    form["properties"]["file"] = FILE
    form["required"] = ["file"]
    schemas[VoiceBody.__name__]["properties"]["audio_sample"] = FILE
    paths: dict[str, Json] = {}
    for route in routes:
        path = route.path.replace(":.+}", "}")
        operation: Json = {
            "summary": inspect.getdoc(route.handler),
            "responses": {
                "200": {"description": "As in OpenAI's API, where that has the route."},
                "default": {"description": "An `error` with `message`, `type` and `code`."},
            },
        }
        if name := path.partition("{")[2].partition("}")[0]:
            operation["parameters"] = [{"name": name, "in": "path", "required": True, "schema": {"type": "string"}}]
        if route.method == "POST" and not path.endswith("/hangup"):
            body = BODIES[path]
            content = {kind: {"schema": references[body, "validation"]} for kind in MEDIA_TYPES.get(body, [JSON])}
            if body is CallBody:
                content[SDP] = {"schema": {"type": "string"}}
            operation["requestBody"] = {"required": True, "content": content}
        paths.setdefault(path, {})[route.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "voxmesh", "version": version("voxmesh")},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        "security": [{"key": []}, {}],
    }
