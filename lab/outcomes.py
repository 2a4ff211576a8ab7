"""What a server made of a request."""

import json
from enum import StrEnum

import httpx

from lab.requests import Request


class Outcome(StrEnum):
    ANSWERED = "answered"
    REFUSED = "refused"  # with OpenAI's error body, and a status that blames the client
    FAILED = "failed"  # with that body, but a status of 500 or in the middle of a stream
    MALFORMED = "malformed"  # neither an answer nor that body
    HUNG = "hung"
    CRASHED = "crashed"


def outcome_of(client: httpx.Client, request: Request) -> Outcome:
    try:
        response = client.post(request.route, content=request.body, headers={"Content-Type": "application/json"})
    except httpx.TimeoutException:
        return Outcome.HUNG
    except httpx.TransportError:
        return Outcome.CRASHED
    try:
        return _judged(response)
    except (ValueError, LookupError, TypeError):
        return Outcome.MALFORMED


def _judged(response: httpx.Response) -> Outcome:
    if response.headers["content-type"].startswith("text/event-stream"):
        events = [line.removeprefix("data: ") for line in response.text.split("\n") if line.startswith("data: ")]
        parts = [json.loads(event) for event in events if event != "[DONE]"]
        if any("error" in part for part in parts):
            return Outcome.FAILED
        return Outcome.ANSWERED if events[-1] == "[DONE]" and parts else Outcome.MALFORMED
    reply = response.json()
    if response.is_success:
        replies = reply if isinstance(reply, list) else [reply]  # llama-server's answer to several prompts
        return Outcome.ANSWERED if replies and all(one["choices"] for one in replies) else Outcome.MALFORMED
    if not (reply["error"]["message"] and reply["error"]["type"]):
        return Outcome.MALFORMED
    return Outcome.REFUSED if response.is_client_error else Outcome.FAILED
