"""The web page: chat with one model, or let two answer and vote for the better reply."""

import asyncio
import html
import random
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import gradio as gr
from fastapi import FastAPI

from inkgpt.modeling.inference.scheduler import GenerationFailed, QueueFull
from inkgpt.recipes.assistant.conversation import Conversation, Exchange, whole_exchanges
from inkgpt.recipes.assistant.responder import Responder
from inkgpt.recipes.assistant.votes import Candidate, VoteFile
from inkgpt.tokenizer import Messages

Model = tuple[str, Responder]  # with its name for the vote file
Updates = dict[Any, Any]

STYLE = """
.gradio-container { width: min(100%, 1100px) !important; margin: auto }
.said { white-space: pre-wrap }
.note { display: block; margin-top: 0.5em; opacity: 0.7 }
"""
PLACEHOLDER = "Type a message / 请输入消息"


@dataclass
class Duel:
    """Two replies that wait for a vote. Which model wrote which never reaches the browser."""

    prompt: Messages
    names: Sequence[str]
    sides: Sequence[Exchange]

    @property
    def is_fair(self) -> bool:
        """Whether there are two different replies, both the models' own."""
        texts = {side.reply.strip() for side in self.sides if not side.refused}
        return len(texts - {""}) == 2


@dataclass
class Visit:
    """Kept on the server, for one tab of one browser."""

    conversation: Conversation = field(default_factory=Conversation)
    duel: Duel | None = None
    has_compared: bool = False


def build_page(models: Sequence[Model], votes: VoteFile) -> FastAPI:
    """Mounted, not launched, so Gradio has no way to share it. With one model, it is compared with itself."""
    with gr.Blocks(title="InkGPT", analytics_enabled=False) as page:
        with gr.Tab("Chat / 对话"):
            ChatTab(models[0][1])
        with gr.Tab("Compare / 对比"):
            CompareTab([models[0], models[-1]], votes)
    page.queue(default_concurrency_limit=None, api_open=False)  # the responder batches, and has its own limit
    return gr.mount_gradio_app(
        FastAPI(openapi_url=None),
        page,
        "/",
        theme=gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"]),
        css=STYLE,
        footer_links=[],
        max_file_size=1,
        **dict.fromkeys(("run_history", "show_error", "ssr_mode", "enable_monitoring", "mcp_server", "pwa"), False),
    )


class ChatTab:
    def __init__(self, responder: Responder) -> None:
        self.responder, self.visit = responder, gr.State(Visit())
        self.log = transcript("chat-log", show_label=False)
        self.box = message_box("chat-box")
        reset = gr.Button("New conversation / 新对话", elem_id="chat-reset", size="md")
        outputs = [self.visit, self.log, self.box]
        sending = self.box.submit(self.send, [self.box, self.visit], outputs, show_progress="hidden")
        sending.then(ready_to_send, None, self.box, show_progress="hidden")
        self.box.stop(ready_to_send, None, self.box, cancels=sending)
        gr.on([reset.click, self.log.clear], self.reset, None, outputs, cancels=sending)

    def reset(self) -> Updates:
        return {self.visit: Visit(), self.log: [], self.box: ready_to_send()}

    async def send(self, asked: str, visit: Visit) -> AsyncIterator[Updates]:
        if not asked.strip():
            return
        box = gr.update(value="", submit_btn=False, stop_btn=True)
        with showing_errors():
            async with aclosing(visit.conversation.ask(asked.strip(), self.responder)) as reply:
                async for _ in reply:
                    yield {self.log: shown(visit.conversation.exchanges), self.box: box}
                    box = gr.skip()


class CompareTab:
    def __init__(self, models: list[Model], votes: VoteFile) -> None:
        self.models, self.votes, self.visit = models, votes, gr.State(Visit())
        with gr.Row():
            self.logs = [transcript(f"compare-{side.lower()}", label=side) for side in "AB"]
        with gr.Row():
            labels = {"a": "A is better / A 更好", "skip": "No preference / 难分高下", "b": "B is better / B 更好"}
            self.buttons = [gr.Button(text, interactive=False, elem_id=f"vote-{key}") for key, text in labels.items()]
        self.status = gr.Markdown("Both sides answer, in a new random order each time.", elem_id="compare-status")
        self.box = message_box("compare-box")
        reset = gr.Button("New conversation / 新对话", elem_id="compare-reset", size="md")
        outputs = [self.visit, *self.logs, *self.buttons, self.status, self.box]
        sending = self.box.submit(self.send, [self.box, self.visit], outputs, show_progress="hidden")
        for button, side in zip(self.buttons, (0, None, 1), strict=True):
            button.click(partial(self.vote, side), self.visit, outputs, show_progress="hidden")
        sending.failure(lambda: "", None, self.status)
        gr.on([reset.click, *(log.clear for log in self.logs)], self.reset, None, outputs, cancels=sending)

    def view(self, visit: Visit, status: str) -> Updates:
        sides = [[side] for side in visit.duel.sides] if visit.duel else [[], []]
        logs = {log: shown(visit.conversation.exchanges + side) for log, side in zip(self.logs, sides, strict=True)}
        buttons = {button: gr.update(interactive=visit.duel is not None) for button in self.buttons}
        return logs | buttons | {self.status: status}

    def reset(self) -> Updates:
        return self.view(visit := Visit(), "A new conversation.") | {self.visit: visit}

    async def send(self, asked: str, visit: Visit) -> AsyncIterator[Updates]:
        """The replies appear together and whole, because their speed would tell the models apart."""
        if not asked.strip():
            return
        if visit.duel:
            raise gr.Error("Vote first, or choose No preference.", print_exception=False)
        yield {self.status: "Both sides are answering…"}
        names, responders = zip(*random.SystemRandom().sample(self.models, 2), strict=True)
        with showing_errors():
            prompt, notes = await visit.conversation.prompt(asked.strip(), *responders)
            duel = Duel(responders[0].with_system(prompt), names, await whole_exchanges(prompt, responders))
        visit.has_compared = True
        if duel.is_fair:
            visit.duel, status = duel, "Which reply is better?"
        else:
            visit.conversation.exchanges.append(max(duel.sides, key=lambda side: (not side.refused, len(side.reply))))
            status = "There is nothing to vote on: the replies were the same, empty or refused."
        yield self.view(visit, " ".join([status, *notes])) | {self.box: ""}

    async def vote(self, side: int | None, visit: Visit) -> Updates:
        duel, visit.duel = visit.duel, None  # at once, so that a second click finds none
        if duel is None and visit.has_compared:
            return {self.status: gr.skip()}
        if duel is None:
            return self.view(visit, "The vote was not saved: the server has restarted since these replies.")
        status = "No vote was saved. The conversation goes on from A."
        if side is not None:
            chosen, rejected = (Candidate(duel.names[place], duel.sides[place].reply) for place in (side, 1 - side))
            try:
                await asyncio.to_thread(self.votes.add, duel.prompt, chosen, rejected)
            except OSError as error:
                visit.duel = duel
                raise gr.Error(f"The vote was not saved: {error.strerror}. Try again.") from error
            status = f"Your vote is saved. The conversation goes on from {'AB'[side]}."
        visit.conversation.exchanges.append(duel.sides[side or 0])
        return self.view(visit, status)


def transcript(elem_id: str, **options: Any) -> gr.Chatbot:
    """Without Markdown, which would let a message bring in links and pictures."""
    plain: dict[str, Any] = {"render_markdown": False, "latex_delimiters": [], "group_consecutive_messages": False}
    return gr.Chatbot(elem_id=elem_id, height="62vh", buttons=[], **plain, **options)


def message_box(elem_id: str) -> gr.Textbox:
    return gr.Textbox(elem_id=elem_id, show_label=False, placeholder=PLACEHOLDER, max_lines=8, submit_btn=True)


def ready_to_send() -> Updates:
    return gr.update(submit_btn=True, stop_btn=False)


def shown(exchanges: list[Exchange]) -> list[dict[str, str]]:
    messages = []
    for exchange in exchanges:
        notes = "".join(f'<small class="note">{as_html(note)}</small>' for note in exchange.notes)
        messages.append({"role": "user", "content": as_html(exchange.asked)})
        messages.append({"role": "assistant", "content": as_html(exchange.reply) + notes})
    return messages


def as_html(text: str) -> str:
    """Even without Markdown, Gradio reads a message as HTML. It also takes the indentation off its lines."""
    escaped = html.escape(text).replace("\n", "&#10;").replace("\t", "&#9;")
    return f'<span class="said">{escaped}</span>'


@contextmanager
def showing_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, QueueFull, GenerationFailed) as error:
        raise gr.Error(html.escape(str(error)), print_exception=False) from error
