"""OpenAI's completion endpoints over a responder."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from fastapi import FastAPI, Request
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from inkgpt.modeling.inference.scheduler import GenerationFailed, QueueFull
from inkgpt.recipes.assistant.access import Refused
from inkgpt.recipes.assistant.openai_requests import ChatRequest, TextRequest
from inkgpt.recipes.assistant.openai_responses import ChatResponse, Json, TextResponse
from inkgpt.recipes.assistant.pieces import Piece
from inkgpt.recipes.assistant.responder import PromptTooLong, Responder

logger = logging.getLogger(__name__)


def build_api(responder: Responder, name: str) -> FastAPI:
    api = FastAPI(openapi_url=None)
    model = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "inkgpt"}
    model["max_model_len"] = responder.engine.context

    @api.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return Completion(responder, name, ChatRequest, ChatResponse, await request.body())

    @api.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return Completion(responder, name, TextRequest, TextResponse, await request.body())

    @api.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [model]})

    @api.get("/v1/models/{asked:path}")
    async def one_model(asked: str) -> Response:
        missing = Refused(404, f"the only model here is {name}", "model_not_found", "model")
        return JSONResponse(model) if asked == name else missing.response()

    @api.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "ok", "unfinished_replies": responder.scheduler.unfinished})

    @api.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        return Refused(error.status_code, f"{error.detail}: {request.method} {request.url.path[:200]}").response()

    return api


class Completion(Response):
    """Does its work as it is sent, so that a client's leaving cancels it at any stage."""

    def __init__(
        self,
        responder: Responder,
        name: str,
        request_class: type[ChatRequest | TextRequest],
        response_class: type[TextResponse],
        body: bytes,
    ) -> None:
        super().__init__()
        self.responder, self.name, self.request_body = responder, name, body
        self.request_class, self.response_class = request_class, response_class

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with asyncio.TaskGroup() as tasks:
            work = tasks.create_task(self.respond(scope, receive, send))
            leaving = tasks.create_task(until_gone(receive))
            await asyncio.wait((work, leaving), return_when=asyncio.FIRST_COMPLETED)
            work.cancel()
            leaving.cancel()

    async def respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        accepted = False
        try:
            request = self.request_class.model_validate_json(self.request_body)
            shape = self.response_class(request.question(), self.name)
            async with aclosing(self.responder.answer(shape.question)) as answer:
                await anext(answer)
                accepted = True
                if request.stream:
                    with_usage = bool(request.stream_options and request.stream_options.include_usage)
                    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
                    stream = StreamingResponse(events(answer, shape, with_usage), 200, headers, "text/event-stream")
                    return await stream.stream_response(send)
                response = JSONResponse(shape.whole([piece async for pieces in answer for piece in pieces]))
        except Exception as error:
            response = (as_failure(error) if accepted else as_refusal(error)).response()
        return await response(scope, receive, send)


async def until_gone(receive: Receive) -> None:
    await receive()  # after the body, the only message is that the client has left


async def events(answer: AsyncIterator[list[Piece]], shape: TextResponse, with_usage: bool) -> AsyncIterator[str]:
    def event(data: Json) -> str:
        return f"data: {json.dumps(data)}\n\n"  # in ASCII, since some clients also end lines at U+2028

    no_usage: dict[str, Any] = {"usage": None} if with_usage else {}
    try:
        async for pieces in answer:
            yield "".join(event(chunk | no_usage) for piece in pieces for chunk in shape.chunks(piece))
        if with_usage:
            yield event(shape.chunk([]) | {"usage": shape.usage()})
    except Exception as error:
        yield event(as_failure(error).body)
    yield "data: [DONE]\n\n"


def as_refusal(error: Exception) -> Refused:
    match error:
        case ValidationError():
            # A field that takes several types has an error for each. The deepest is about the type that was meant.
            faults = error.errors(include_input=False, include_url=False)
            same_field = (fault for fault in faults if fault["loc"][:1] == faults[0]["loc"][:1])
            fault = max(same_field, key=lambda fault: len(fault["loc"]))
            names = (str(part) for part in fault["loc"] if not str(part).startswith(("list[", "constrained-")))
            param = ".".join(name for name in names if name != "str")[:200] or None
            cause = "this server does not support it" if fault["type"] == "extra_forbidden" else fault["msg"]
            return Refused(400, f"{param}: {cause}" if param else cause, param=param)
        case PromptTooLong():
            return Refused(400, str(error), "context_length_exceeded")
        case ValueError():
            return Refused(400, str(error))
        case QueueFull():
            return Refused(429, str(error), "queue_full")
    return as_failure(error)


def as_failure(error: Exception) -> Refused:
    if not isinstance(error, GenerationFailed):  # which the scheduler has logged
        logger.error("a request failed", exc_info=error)
    return Refused(500, "the server failed to answer; its log has the cause")
