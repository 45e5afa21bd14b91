"""A reply as it is handed out: pieces of text, each with the log-probabilities of its tokens."""

import codecs
import re
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Literal

from tokenizers import decoders
from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

from inkgpt.modeling.inference.text import ReplyText

if TYPE_CHECKING:
    from inkgpt.recipes.assistant.fact_check import Claim

FinishReason = Literal["stop", "length", "content_filter"]


@dataclass
class Token:
    spelling: bytes  # may be part of a character
    logprob: float
    offset: int = 0  # in characters, from the start of the reply
    likeliest: list["Token"] = field(default_factory=list)


@dataclass
class Piece:
    index: int  # which of the request's replies it belongs to
    text: str
    tokens: list[Token] = field(default_factory=list)
    finish_reason: FinishReason | None = None  # in a reply's last piece, as are the claims
    claims: "list[Claim] | None" = None


class Cutter:
    """Cuts from a growing reply what has not been handed out yet."""

    def __init__(self, index: int, text: ReplyText) -> None:
        self.index, self.text, self.reply = index, text, text.reply
        self.sent, self.finished = "", False
        self.sent_tokens = self.token_bytes = self.token_characters = 0
        self.characters = codecs.getincrementaldecoder("utf-8")("replace")

    def cut(self) -> Piece:
        self.finished = self.reply.done
        settled = self.text.settled()
        piece = Piece(self.index, settled[len(self.sent) :])
        self.sent += piece.text
        if self.reply.top_logprobs is not None:
            piece.tokens = self.new_tokens()
        if self.finished:
            piece.finish_reason = "stop" if self.reply.stopped else "length"
        return piece

    def new_tokens(self) -> list[Token]:
        """Those that begin within the text sent: no stop token, and nothing from a stop string on."""
        tokenizer, reply, tokens = self.text.tokenizer, self.reply, []
        sent_bytes = len(self.sent.encode())
        for token_id, noted in zip(reply.tokens[self.sent_tokens :], reply.logprobs[self.sent_tokens :], strict=False):
            is_stop = token_id in reply.stop_ids
            is_whole = self.finished and (not reply.stopped or reply.tokens[-1] in reply.stop_ids)
            if is_stop or (self.token_bytes >= sent_bytes and not is_whole):
                break
            likeliest = [Token(spelling(tokenizer, rival), logprob) for rival, logprob in noted.likeliest]
            tokens.append(Token(spelling(tokenizer, token_id), noted.chosen, self.token_characters, likeliest))
            self.sent_tokens += 1
            if self.text.decode([token_id]):  # a control token leaves no text
                self.token_bytes += len(tokens[-1].spelling)
                self.token_characters += len(self.characters.decode(tokens[-1].spelling))
        return tokens


def spelling(tokenizer: PreTrainedTokenizerBase, token_id: int) -> bytes:
    token = tokenizer.convert_ids_to_tokens(token_id) or ""  # a model's table may be longer than the vocabulary
    if isinstance(tokenizer.backend_tokenizer.decoder, decoders.ByteLevel):
        return bytes(map(byte_values().__getitem__, token)) if set(token) <= byte_values().keys() else token.encode()
    if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", token):
        return bytes.fromhex(byte[1])
    return token.replace("▁", " ").replace("</w>", " ").encode()


@cache
def byte_values() -> dict[str, int]:
    return {letter: byte for byte, letter in bytes_to_unicode().items()}
