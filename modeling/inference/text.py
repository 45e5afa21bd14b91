"""A reply's tokens as text: whole characters only, and nothing from a stop string on."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from inkgpt.modeling.inference.reply import Reply

BROKEN = "\N{REPLACEMENT CHARACTER}"
LONGEST_CHARACTER = 4  # in bytes, and so in tokens


class ReplyText:
    def __init__(
        self, reply: Reply, tokenizer: PreTrainedTokenizerBase, stop_strings: Sequence[str], continues_prompt: bool
    ) -> None:
        self.reply, self.tokenizer, self.stop_strings = reply, tokenizer, stop_strings
        # Some tokenizers drop the space before a text's first word, so a continuation is decoded after the prompt's
        # last character.
        tails = (reply.prompt[-size:] for size in range(1, LONGEST_CHARACTER + 1)) if continues_prompt else ()
        self.context = next((tail for tail in tails if BROKEN not in self.decode(tail)), [])
        self.start = len(self.decode(self.context))
        if stop_strings:
            self.window = max(len(stop.encode()) for stop in stop_strings) + LONGEST_CHARACTER
            reply.has_stop_string = self.has_stop_string

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def uncut(self) -> str:
        tokens = list(self.reply.tokens)  # the engine's thread may be adding to them
        if tokens and tokens[-1] in self.reply.stop_ids:
            tokens = tokens[:-1]
        # With byte tokens, half a character can spoil the whole characters before it, so it is left undecoded.
        for spare in range(min(LONGEST_CHARACTER, len(tokens) + 1)):
            text = self.decode(self.context + tokens[: len(tokens) - spare])
            if spare == 0:
                whole = text.rstrip(BROKEN)
            if not text.endswith(BROKEN):
                return max(whole, text, key=len)[self.start :]
        return whole[self.start :]

    def has_stop_string(self) -> bool:
        """The last few tokens rule most steps out, without decoding the whole reply."""
        tokens = self.reply.tokens
        recent = self.decode(self.context + tokens if len(tokens) <= self.window else tokens[-self.window :])
        return any((stop in recent or BROKEN in recent) and stop in self.uncut() for stop in self.stop_strings)

    def settled(self) -> str:
        """The text that later tokens cannot change."""
        done, text = self.reply.done, self.uncut()  # in this order, since the reply may end meanwhile
        ends = [text.index(stop) for stop in self.stop_strings if stop in text]
        if not done:
            begun = (stop[:size] for stop in self.stop_strings for size in range(1, len(stop)))
            ends += [len(text) - len(beginning) for beginning in begun if text.endswith(beginning)]
        return text[: min(ends, default=len(text))]
