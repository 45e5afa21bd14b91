"""Pieces of replies in the shapes of OpenAI's responses, whole or as the chunks of a stream."""

import json
import re
import time
import uuid
from dataclasses import asdict
from itertools import groupby
from typing import Any

from inkgpt.recipes.assistant.pieces import Piece, Token
from inkgpt.recipes.assistant.responder import Question

Json = dict[str, Any]
LEAST_LOGPROB = -9999.0  # JSON has no infinity
TOOL_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


class TextResponse:
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, question: Question, model: str) -> None:
        self.question = question
        self.head = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self.begun: set[int] = set()

    def whole(self, pieces: list[Piece]) -> Json:
        by_reply = groupby(sorted(pieces, key=lambda piece: piece.index), key=lambda piece: piece.index)
        choices = [self.choice(joined(list(own))) for _, own in by_reply]
        return self.head | {"object": self.whole_object, "choices": choices, "usage": self.usage()}

    def chunks(self, piece: Piece) -> list[Json]:
        return [self.chunk([self.choice(piece)])]

    def chunk(self, choices: list[Json]) -> Json:
        return self.head | {"object": self.chunk_object, "choices": choices}

    def usage(self) -> Json:
        prompt, reply = self.question.prompt_tokens, self.question.reply_tokens
        return {"prompt_tokens": prompt, "completion_tokens": reply, "total_tokens": prompt + reply}

    def choice(self, piece: Piece) -> Json:
        has_logprobs = self.question.top_logprobs is not None and piece.finish_reason != "content_filter"
        choice = {"index": piece.index, "finish_reason": piece.finish_reason}
        choice |= {"logprobs": self.logprobs(piece) if has_logprobs else None}  # type: ignore[dict-item]
        claims = {} if piece.claims is None else {"fact_check": [asdict(claim) for claim in piece.claims]}
        return choice | self.content(piece) | claims

    def content(self, piece: Piece) -> Json:
        return {"text": piece.text}

    def logprobs(self, piece: Piece) -> Json:
        prompt = self.question.prompts[piece.index // self.question.fields.get("num_return_sequences", 1)]
        start = len(prompt) if isinstance(prompt, str) else 0
        return {
            "tokens": [name_of(token) for token in piece.tokens],
            "token_logprobs": [logprob_of(token) for token in piece.tokens],
            "top_logprobs": [
                {name_of(rival): logprob_of(rival) for rival in (*token.likeliest, token)} for token in piece.tokens
            ],
            "text_offset": [start + token.offset for token in piece.tokens],
        }


class ChatResponse(TextResponse):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def chunks(self, piece: Piece) -> list[Json]:
        """As from OpenAI, a reply's role comes in a chunk of its own, and so does its end."""
        choice = self.choice(piece)
        delta, blank = choice.pop("message"), {"index": piece.index, "finish_reason": None, "logprobs": None}
        opening = {"role": delta.pop("role"), "content": ""}
        for index, call in enumerate(delta.get("tool_calls", ())):
            call["index"] = index
        choices = [] if piece.index in self.begun else [blank | {"delta": opening}]
        self.begun.add(piece.index)
        if piece.text or piece.tokens:
            choices.append(blank | {"delta": delta, "logprobs": choice["logprobs"]})
        if piece.finish_reason:
            choices.append(choice | {"delta": {}, "logprobs": None})
        return [self.chunk([choice]) for choice in choices]

    def content(self, piece: Piece) -> Json:
        if self.question.tools and piece.finish_reason == "stop" and (calls := tool_calls(piece.text)):
            message = {"role": "assistant", "content": TOOL_CALL.sub("", piece.text).strip() or None}
            return {"message": message | {"tool_calls": calls}, "finish_reason": "tool_calls"}
        return {"message": {"role": "assistant", "content": piece.text}}

    def logprobs(self, piece: Piece) -> Json:
        def entry(token: Token) -> Json:
            return {"token": name_of(token), "logprob": logprob_of(token), "bytes": list(token.spelling)}

        return {"content": [entry(token) | {"top_logprobs": [*map(entry, token.likeliest)]} for token in piece.tokens]}


def joined(pieces: list[Piece]) -> Piece:
    last, tokens = pieces[-1], [token for piece in pieces for token in piece.tokens]
    return Piece(last.index, "".join(piece.text for piece in pieces), tokens, last.finish_reason, last.claims)


def name_of(token: Token) -> str:
    try:
        return token.spelling.decode()
    except UnicodeDecodeError:  # part of a character
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.spelling)


def logprob_of(token: Token) -> float:
    return max(LEAST_LOGPROB, token.logprob)


def tool_calls(text: str) -> list[Json]:
    """None at all if one is malformed: the client then gets the model's text as it stands."""
    try:
        calls = [json.loads(call) for call in TOOL_CALL.findall(text)]
        functions = [
            {"name": str(call["name"]), "arguments": json.dumps(call.get("arguments", {}), ensure_ascii=False)}
            for call in calls
        ]
    except (ValueError, KeyError, TypeError, RecursionError):
        return []
    return [{"id": f"call_{uuid.uuid4().hex}", "type": "function", "function": function} for function in functions]
