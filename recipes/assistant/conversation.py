"""One person's conversation with a model."""

from collections import Counter
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field

from inkgpt.recipes.assistant.pieces import Piece
from inkgpt.recipes.assistant.responder import Question, Responder
from inkgpt.tokenizer import Messages


@dataclass
class Exchange:
    asked: str
    reply: str = ""
    refused: bool = False
    notes: list[str] = field(default_factory=list)  # for the reader; the model never sees them

    def take(self, piece: Piece) -> None:
        self.reply += piece.text
        self.refused = piece.finish_reason == "content_filter"
        if piece.finish_reason == "length":
            self.notes.append("The reply reached its length limit.")
        self.notes += map(str, piece.claims or ())


@dataclass
class Conversation:
    exchanges: list[Exchange] = field(default_factory=list)

    async def prompt(self, asked: str, *responders: Responder) -> tuple[Messages, list[str]]:
        """What fits every one of the models, and a note if that is not everything."""
        whole = [
            {"role": role, "content": text}
            for exchange in self.exchanges
            if exchange.reply.strip() and not exchange.refused
            for role, text in (("user", exchange.asked), ("assistant", exchange.reply))
        ]
        whole.append({"role": "user", "content": asked})
        kept: Messages = whole
        for responder in responders:
            kept = await responder.shortened(kept)
        dropped = (len(whole) - len(kept)) // 2
        turns = "turn no longer fits" if dropped == 1 else f"{dropped} turns no longer fit"
        return kept, [f"The first {turns} in the model's context."] if dropped else []

    async def ask(self, asked: str, responder: Responder) -> AsyncGenerator[str, None]:
        """Yields the reply's text as it comes. The exchange joins the conversation once the model accepts it."""
        prompt, notes = await self.prompt(asked, responder)
        async with aclosing(responder.answer(Question([prompt], streamed=True))) as answer:
            await anext(answer)
            self.exchanges.append(exchange := Exchange(asked, notes=notes))
            yield ""
            async for (piece,) in answer:
                exchange.take(piece)
                yield piece.text


async def whole_exchanges(prompt: Messages, responders: Sequence[Responder]) -> list[Exchange]:
    """One from each. A model that is named twice answers in one batch; two take turns, to not fight for the cores."""
    exchanges = []
    for responder, count in Counter(responders).items():
        own = [Exchange(prompt[-1]["content"]) for _ in range(count)]
        async with aclosing(responder.answer(Question([prompt], {"num_return_sequences": count}))) as answer:
            async for pieces in answer:
                for piece in pieces:
                    own[piece.index].take(piece)
        exchanges += own
    return exchanges
