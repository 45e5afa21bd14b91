"""An OpenAI-compatible endpoint as a `ChatModel`. A key goes only to the address that it was given for."""

import logging
import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from random import Random
from typing import Any
from urllib.parse import urlsplit

import httpx2
import openai
from openai.types.chat.chat_completion import Choice

from inkgpt.modeling.inference.settings import Settings
from inkgpt.recipes.assistant.models import LIKELIEST_TOKENS, ChatModel, Completion
from inkgpt.recipes.assistant.templates import Conversation

logger = logging.getLogger(__name__)

OPENAI_URL = "https://api.openai.com/v1"
FORM = "an endpoint is written MODEL@https://host/v1, or MODEL@https://host/v1#NAME if the variable NAME has its key"
CONCURRENT_REQUESTS = 8
TIMEOUT_SECONDS = 300
TOKENS_OF_A_CHOICE = 8
SENT_SETTINGS = {"max_new_tokens", "do_sample", "temperature", "top_p", "stop_strings", "num_return_sequences", "seed"}
SENT_HEADERS = {"accept", "accept-encoding", "content-length", "content-type", "host", "user-agent"}


class Endpoint(ChatModel):
    def __init__(self, model: str, base_url: str, api_key: str | None = None) -> None:
        super().__init__(model)
        address = urlsplit(base_url)
        # The address is not shown: it may have a key in it.
        if not model or address.scheme not in ("http", "https") or not address.hostname:
            raise ValueError(FORM)
        if address.username or address.password or address.query:
            raise ValueError(f"the address has a password or a query, which logs would show; {FORM}")
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise ValueError(f"the key for {base_url} has characters that a key cannot have")
        if api_key and address.scheme == "http" and address.hostname not in ("localhost", "127.0.0.1", "::1"):
            logger.warning("The key for %s travels unencrypted, because the address is not https.", base_url)
        self.base_url, self.key, self.gives_log_probs = base_url, api_key, True
        # OpenAI's newer models refuse the old name, and many other servers ignore the new one.
        self.limit_name = "max_completion_tokens" if address.hostname == "api.openai.com" else "max_tokens"
        transport = openai.DefaultHttpxClient(follow_redirects=False, event_hooks={"request": [self.sign]})
        self.client = openai.OpenAI(api_key="unused", base_url=base_url, timeout=TIMEOUT_SECONDS, http_client=transport)

    @classmethod
    def parse(cls, name: str) -> "Endpoint":
        """MODEL@URL#VARIABLE. Without a variable, OPENAI_API_KEY is used if this is the address that it is for."""
        before, _, after = name.partition("://")
        model, _, scheme = before.rpartition("@")
        url, _, variable = f"{scheme}://{after}".partition("#")
        if variable and not os.environ.get(variable):
            raise ValueError(f"what follows # is not the name of an environment variable that is set; {FORM}")
        if not variable and url.rstrip("/") == (os.environ.get("OPENAI_BASE_URL") or OPENAI_URL).rstrip("/"):
            variable = "OPENAI_API_KEY"
        return cls(model, url, os.environ.get(variable, "").strip() or None)

    def sign(self, request: httpx2.Request) -> None:
        """The client adds headers from OPENAI_* variables, secrets among them, whatever the address."""
        for header in set(request.headers) - SENT_HEADERS:
            del request.headers[header]
        if self.key:
            request.headers["authorization"] = f"Bearer {self.key}"

    def complete(self, conversations: Sequence[Conversation], **sampling: Any) -> list[Completion]:
        settings = Settings.of(sampling, {})
        if others := sorted(name for name in sampling.keys() - SENT_SETTINGS if sampling[name] is not None):
            raise ValueError(f"an endpoint takes no {', '.join(others)}")
        fields: dict[str, Any] = {
            self.limit_name: settings.max_new_tokens,
            "temperature": 0 if settings.greedy else settings.temperature,
        }
        fields |= {"top_p": settings.top_p} if settings.top_p < 1 else {}
        fields |= {"stop": list(settings.stop_strings)} if settings.stop_strings else {}
        # Many servers ignore `n`, so each reply is a request, with a seed of its own.
        requests = [fields | {"messages": one} for one in conversations for _ in range(settings.num_return_sequences)]
        if settings.seed is not None:
            seeds = Random(settings.seed)
            requests = [request | {"seed": seeds.getrandbits(31)} for request in requests]
        return [
            Completion(self.hide_key(choice.message.content or "").strip(), choice.finish_reason in ("stop", None))
            for choice in self.send_all(requests)
        ]

    def openings(self, conversations: Sequence[Conversation]) -> list[list[tuple[str, float]]]:
        """Where the endpoint gives no log-probabilities, what it says counts as certain."""
        requests = [{"messages": one, self.limit_name: TOKENS_OF_A_CHOICE, "temperature": 0} for one in conversations]
        if self.gives_log_probs:
            try:
                asked = {"logprobs": True, "top_logprobs": LIKELIEST_TOKENS}
                return [openings_of(choice) for choice in self.send_all([request | asked for request in requests])]
            except ValueError as error:
                if "logprob" not in str(error).lower():
                    raise
                self.gives_log_probs = False
        return [openings_of(choice) for choice in self.send_all(requests)]

    def send_all(self, requests: list[dict[str, Any]]) -> list[Choice]:
        pool = ThreadPoolExecutor(CONCURRENT_REQUESTS)
        try:
            responses = list(pool.map(self.send, requests))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        for usage in (response.usage for response in responses):
            self.usage.add(getattr(usage, "prompt_tokens", 0) or 0, getattr(usage, "completion_tokens", 0) or 0)
        return [response.choices[0] for response in responses]

    def send(self, request: dict[str, Any]) -> Any:
        place = f"{self.name} at {self.base_url}"
        try:
            response = self.client.chat.completions.create(model=self.name, **request)
        except (openai.APIError, ValueError) as error:
            status = getattr(error, "status_code", None)
            hint = f". No key was sent; {FORM}" if status in (401, 403) and not self.key else ""
            cause = self.hide_key(str(error))[:500]  # and not chained, since the original may quote the key
            if status in (400, 413, 422):
                raise ValueError(f"{self.name} refused the request: {cause}") from None
            raise OSError(f"{place} failed: {cause}{hint}") from None
        if not getattr(response, "choices", None) or response.choices[0].message is None:
            raise OSError(f"{place} did not answer with a chat completion; the address usually ends in /v1")
        return response

    def hide_key(self, text: str) -> str:
        """A short key is a placeholder such as "none", and may well be a word of the text."""
        return text.replace(self.key, "[key]") if self.key and len(self.key) >= 8 else text


def openings_of(choice: Choice) -> list[tuple[str, float]]:
    tokens = (choice.logprobs and choice.logprobs.content) or []
    first = next((token for token in tokens if any(map(str.isalnum, token.token))), None)  # past "**" and the like
    if first is None or not first.top_logprobs:
        return [(choice.message.content or "", 1.0)]
    return [(option.token, math.exp(option.logprob)) for option in first.top_logprobs]
