"""Chat models that follow a script, in this process or behind a loopback endpoint."""

import json
import math
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

from inkgpt.recipes.assistant.models import ChatModel, Completion


class ScriptedModel(ChatModel):
    """`reply(messages, number)` gives the text of a prompt's nth reply, and `opening(messages)` {word: probability}."""

    def __init__(self, reply=None, opening=None):
        super().__init__("scripted")
        self.reply, self.opening, self.seen = reply, opening, []

    def complete(self, conversations, num_return_sequences=1, **sampling):
        self.seen += [list(messages) for messages in conversations for _ in range(num_return_sequences)]
        replies = (self.reply(messages, n) for messages in conversations for n in range(num_return_sequences))
        return [Completion(reply) if isinstance(reply, str) else reply for reply in replies]

    def openings(self, conversations):
        return [list(self.opening(messages).items()) for messages in conversations]


def completion(text, likeliest=None, finish_reason="stop"):
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": finish_reason}
    if likeliest:
        rivals = [{"token": token, "logprob": math.log(weight), "bytes": None} for token, weight in likeliest.items()]
        choice["logprobs"] = {"content": [rivals[0] | {"top_logprobs": rivals}]}
    return 200, {
        "object": "chat.completion",
        "choices": [choice],
        "usage": {"prompt_tokens": 7, "completion_tokens": 2},
    }


@contextmanager
def endpoint(respond):
    """Yields its URL and the (headers, body) of each request. `respond(body)` gives a status, JSON and any headers."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            requests.append(({name.lower(): value for name, value in self.headers.items()}, body))
            status, answer, *extra = respond(body)
            self.send_response(status)
            for name, value in [("content-type", "application/json"), ("x-should-retry", "false"), *extra]:
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", requests
        finally:
            server.shutdown()
