"""Generates /openapi.json from the route declarations, and serves its viewer at /docs."""

import inspect
import re
from collections.abc import Awaitable, Sequence
from typing import Any, get_args, get_origin

import msgspec

import nextclick
from nextclick.http.dashboard.page import render_docs_page
from nextclick.http.routing import HTML, JSON, Request, Response, Route, declare_route
from nextclick.http.security import get_token
from nextclick.settings import HttpSettings

_REF_TEMPLATE = "#/components/schemas/{name}"
_ERROR_DESCRIPTIONS = {
    401: "The token is missing or wrong.",
    403: "The request's origin, host name or visitor token is not allowed.",
    404: "There is no such item.",
    413: "The body is too large.",
    422: "Invalid input. Nothing was recorded.",
    429: "The client is over its rate limit.",
    503: "The server is temporarily unavailable. Retry.",
}


class Error(msgspec.Struct):
    """The body of every error response. `error` gives the location, the cause and the fix."""

    error: str


class DocsRoutes:
    def __init__(self, settings: HttpSettings, routes: Sequence[Route]) -> None:
        self._has_token = bool(get_token(settings))
        self._routes = [route for route in routes if route.is_documented]

    @declare_route("GET", "/openapi.json", is_documented=False)
    async def get_openapi_document(self, request: Request) -> dict[str, Any]:
        value_types = [
            value_type for route in self._routes for value_type in (route.body, _get_response_type(route))
        ]
        paths: dict[str, dict[str, Any]] = {}
        for route in self._routes:
            paths.setdefault(route.path, {})[route.method.lower()] = _build_operation(route)
        _, schemas = msgspec.json.schema_components([Error, *value_types], ref_template=_REF_TEMPLATE)
        return {
            "openapi": "3.1.0",
            "info": {
                "title": "nextclick",
                "version": nextclick.__version__,
                "description": _format_introduction(self._has_token),
            },
            "security": [{"token": []}, *([] if self._has_token else [{}])],
            "paths": paths,
            "components": {
                "schemas": schemas,
                "securitySchemes": {
                    "token": {"type": "http", "scheme": "bearer", "description": "NEXTCLICK_TOKEN"}
                },
            },
        }

    @declare_route("GET", "/docs", is_documented=False)
    async def get_docs_page(self, request: Request) -> Response:
        return Response(render_docs_page(), 200, HTML)


def _format_introduction(has_token: bool) -> str:
    return (
        "Send the catalogue and the clicks, and request recommendations. Call the API from your backend: a shop's "
        "pages may call only the /storefront routes. The examples are in nextclick's own format: a server whose "
        "[input] settings name another takes its events in that one.\n\n"
        f"This server has {'a' if has_token else 'no'} token. Where NEXTCLICK_TOKEN sets one, every route but "
        "/health, /ready and the storefront's needs the header 'Authorization: Bearer TOKEN'. A browser asks for it "
        "as a password.\n\n"
        'An error\'s body is {"error": "the location, the cause and the fix"}.'
    )


def _get_response_type(route: Route) -> Any:
    """Return the type that the handler's result is encoded from, or None if it encodes its own `Response`."""
    annotation = inspect.get_annotations(route.handler)["return"]
    value_type = get_args(annotation)[0] if get_origin(annotation) is Awaitable else annotation
    return None if value_type is Response else value_type


def _build_operation(route: Route) -> dict[str, Any]:
    needs_token, response_type = route.access == "token", _get_response_type(route)
    statuses = {*route.error_statuses, *([401, 403] if needs_token else []), *([413] if route.body else [])}
    summary, _, description = (inspect.getdoc(route.handler) or "").partition("\n\n")
    content = _build_content(response_type) if response_type else {"*/*": {}}
    operation: dict[str, Any] = {
        "operationId": route.handler.__name__,
        "summary": summary,
        "description": " ".join(description.split()),
        "parameters": _build_parameters(route),
        "responses": {"200": {"description": "Done.", "content": content}}
        | {
            str(status): {"description": _ERROR_DESCRIPTIONS[status], "content": _build_content(Error)}
            for status in sorted(statuses)
        },
    }
    if route.body:
        example = route.example() if callable(route.example) else route.example
        operation["requestBody"] = {"required": True, "content": _build_content(route.body, example=example)}
    if route.warning:
        operation["x-confirm"] = route.warning
    return operation if needs_token else operation | {"security": []}


def _build_parameters(route: Route) -> list[dict[str, Any]]:
    parameters: list[dict[str, Any]] = [
        {"name": name, "in": "path", "required": True, "schema": _build_schema(str)}
        for name in re.findall(r"{(\w+)}", route.path)
    ]
    parameters += [
        {"name": name, "in": "query", "schema": _build_schema(value_type), "description": description}
        for name, (value_type, description) in route.query.items()
    ]
    for parameter in parameters:
        if parameter["name"] in route.parameter_examples:
            parameter["example"] = route.parameter_examples[parameter["name"]]
    return parameters


def _build_content(value_type: Any, **extra_fields: Any) -> dict[str, Any]:
    return {JSON: {"schema": _build_schema(value_type), **extra_fields}}


def _build_schema(value_type: Any) -> dict[str, Any]:
    (schema,), _ = msgspec.json.schema_components([value_type], ref_template=_REF_TEMPLATE)
    return schema
