"""The parts of the OpenAPI document that FastAPI cannot derive from the routes."""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from earmark.api.problems import PROBLEM_MEDIA_TYPE
from earmark.schemas.cases import CaseEvent, CaseEventType
from earmark.schemas.messages import ClientMessage, ServerMessage, WebhookEvent, WebhookEventType
from earmark.schemas.problems import ProblemDetails

REFERENCE_TEMPLATE = "#/components/schemas/{model}"
SECURITY_SCHEMES_BY_PREFIX = {"/v1": "key", "/panel/": "panel_token"}
WEBSOCKET_SUMMARIES = {
    "/v1/groups/{group}/stream": "Stream a live call with an API key",
    "/v1/calls/stream": "Stream a registered call with its token",
}
WEBHOOK_EVENTS: dict[WebhookEventType | CaseEventType, tuple[str, type[BaseModel]]] = {
    "call.updated": ("A live call's result changed", WebhookEvent),
    "call.ended": ("A live call ended", WebhookEvent),
    "case.opened": ("One voice was found on several accounts", CaseEvent),
    "case.updated": ("A case gained voiceprints", CaseEvent),
}
WEBHOOK_HEADER_DESCRIPTIONS = {
    "webhook-id": "The same in every attempt of a delivery, for deduplication",
    "webhook-timestamp": "The time of this attempt, in seconds since the Unix epoch",
    "webhook-signature": "The Standard Webhooks signature, made with the webhook's `secret`",
}


def _build_reference(model: type[BaseModel]) -> dict[str, str]:
    return {"$ref": REFERENCE_TEMPLATE.format(model=model.__name__)}


ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    status: {"description": description, "content": {PROBLEM_MEDIA_TYPE: {"schema": _build_reference(ProblemDetails)}}}
    for status, description in {"4XX": "Client error", "503": "Temporarily unavailable; see `Retry-After`"}.items()
}


def customize_openapi(app: FastAPI) -> None:
    generate_openapi = app.openapi

    def generate_complete_openapi() -> dict[str, Any]:
        document = generate_openapi()
        if "x-websockets" not in document:  # FastAPI caches the document, with these additions
            _add_schemas(document)
            _add_security(document)
            _add_binary_media_types(document)
            _add_webhooks(document)
            _add_websockets(document)
        return document

    app.openapi = generate_complete_openapi  # type: ignore[method-assign]


def _add_schemas(document: dict[str, Any]) -> None:
    """Add the models that are in no route's signature."""
    _, definitions = models_json_schema(
        [
            (ProblemDetails, "serialization"),
            (ClientMessage, "validation"),
            (ServerMessage, "serialization"),
            (WebhookEvent, "serialization"),
            (CaseEvent, "serialization"),
        ],
        ref_template=REFERENCE_TEMPLATE,
    )
    schemas = definitions["$defs"] | document["components"]["schemas"]
    document["components"]["schemas"] = dict(sorted(schemas.items()))


def _add_security(document: dict[str, Any]) -> None:
    document["components"]["securitySchemes"] = {
        scheme_name: {"type": "http", "scheme": "bearer"} for scheme_name in SECURITY_SCHEMES_BY_PREFIX.values()
    }
    for path, operations in document["paths"].items():
        for operation in operations.values():
            operation["security"] = [
                {scheme_name: []}
                for prefix, scheme_name in SECURITY_SCHEMES_BY_PREFIX.items()
                if path.startswith(prefix)
            ]


def _add_binary_media_types(document: dict[str, Any]) -> None:
    """List ZIP responses as generic binary too: openapi-python-client omits a response that is only a ZIP."""
    for operations in document["paths"].values():
        for operation in operations.values():
            for response in operation["responses"].values():
                if zip_content := response.get("content", {}).get("application/zip"):
                    response["content"]["application/octet-stream"] = zip_content


def _add_webhooks(document: dict[str, Any]) -> None:
    headers = [
        {"name": name, "in": "header", "required": True, "description": description, "schema": {"type": "string"}}
        for name, description in WEBHOOK_HEADER_DESCRIPTIONS.items()
    ]
    document["webhooks"] = {
        event_type: {
            "post": {
                "operationId": event_type.replace(".", "_"),
                "summary": summary,
                "parameters": headers,
                "requestBody": {"required": True, "content": {"application/json": {"schema": _build_reference(model)}}},
                "responses": {"2XX": {"description": "Acknowledges the delivery. Any other status causes a retry"}},
            }
        }
        for event_type, (summary, model) in WEBHOOK_EVENTS.items()
    }


def _add_websockets(document: dict[str, Any]) -> None:
    """Map each WebSocket path to its messages in an extension, because OpenAPI cannot describe WebSockets."""
    document["x-websockets"] = {
        path: {
            "summary": summary,
            "clientMessage": _build_reference(ClientMessage),
            "serverMessage": _build_reference(ServerMessage),
        }
        for path, summary in WEBSOCKET_SUMMARIES.items()
    }
