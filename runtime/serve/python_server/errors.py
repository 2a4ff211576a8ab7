"""A request that cannot be answered, as OpenAI's error body."""

import sys
from http import HTTPStatus

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from gguf_tools.errors import InputError

_TYPES = {
    HTTPStatus.UNAUTHORIZED: "authentication_error",
    HTTPStatus.FORBIDDEN: "permission_error",
    HTTPStatus.NOT_FOUND: "not_found_error",
    HTTPStatus.INTERNAL_SERVER_ERROR: "server_error",
    HTTPStatus.NOT_IMPLEMENTED: "not_supported_error",
    HTTPStatus.SERVICE_UNAVAILABLE: "unavailable_error",
}


class ContextExceededError(InputError):
    """Clients look for this error's code, to shorten a conversation."""


def error_response(status: int, message: str, code: str | None = None) -> JSONResponse:
    kind = _TYPES.get(HTTPStatus(status), "invalid_request_error")
    return JSONResponse({"error": {"message": message, "type": kind, "param": None, "code": code}}, status)


def response_to(error: Exception) -> JSONResponse:
    """Return what to tell the client. Its own mistake is never a 500, which clients try again."""
    if isinstance(error, HTTPException):
        return error_response(error.status_code, error.detail)
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        return error_response(HTTPStatus.BAD_REQUEST, f"{'.'.join(map(str, first['loc']))}: {first['msg']}")
    if isinstance(error, ContextExceededError):
        return error_response(HTTPStatus.BAD_REQUEST, str(error), "context_length_exceeded")
    if isinstance(error, InputError):
        return error_response(HTTPStatus.BAD_REQUEST, str(error))
    sys.stderr.write(f"A request failed: {error!r}\n")
    return error_response(HTTPStatus.INTERNAL_SERVER_ERROR, str(error) or repr(error))
