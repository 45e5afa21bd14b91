"""The engine as a `ChatModel`."""

import math
from collections.abc import Sequence
from typing import Any

from inkgpt.modeling.inference.engine import Engine, Prompt
from inkgpt.modeling.inference.settings import Settings
from inkgpt.recipes.assistant.models import LIKELIEST_TOKENS, ChatModel, Completion, public_name
from inkgpt.recipes.assistant.prompt_reader import PromptReader
from inkgpt.recipes.assistant.templates import LANGUAGES, Conversation, templates, transcript, turn
from inkgpt.tokenizer import encode_prompt


class LocalModel(ChatModel):
    """A model with no chat template continues a transcript, up to where the user would speak again."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(public_name(engine.name))
        self.engine = engine
        self.reader: PromptReader | None = None

    def complete(self, conversations: Sequence[Conversation], **sampling: Any) -> list[Completion]:
        if not self.engine.tokenizer.chat_template:
            next_turns = ["\n" + templates(language)["speakers"]["user"].strip() for language in LANGUAGES]
            sampling["stop_strings"] = [*Settings.of(sampling, {}).stop_strings, *next_turns]
        settings = Settings.of(sampling, self.engine.defaults)
        texts = self.engine.start_texts([self.prompt(messages) for messages in conversations], settings)
        replies = [text.reply for text in texts]
        self.engine.complete(replies)
        for reply in replies:
            self.usage.add(len(reply.prompt), len(reply.tokens))
        return [Completion(text.settled().strip(), text.reply.stopped) for text in texts]

    def openings(self, conversations: Sequence[Conversation]) -> list[list[tuple[str, float]]]:
        engine, tokenizer = self.engine, self.engine.tokenizer
        prompts = [self.prompt(messages) for messages in conversations]
        ids = [encode_prompt(tokenizer, prompt) for prompt in prompts]
        if engine.decoder and ids and max(map(len, ids)) < engine.context:
            if not self.reader or self.reader.decoder is not engine.decoder:
                self.reader = PromptReader(engine.decoder)
            likeliest = self.reader.likeliest(ids, LIKELIEST_TOKENS)
        else:  # a stock class; or a prompt that is too long, which the engine refuses
            likeliest = engine.next_tokens(prompts, LIKELIEST_TOKENS)
        for prompt in ids:
            self.usage.add(len(prompt), 1)
        return [[(tokenizer.decode([token]), math.exp(value)) for token, value in row.items()] for row in likeliest]

    def prompt(self, messages: Conversation) -> Prompt:
        if self.engine.tokenizer.chat_template:
            return messages
        return transcript([*messages, turn("assistant", "")]).rstrip()
