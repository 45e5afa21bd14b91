"""The bodies of OpenAI's two completion requests. A field that would be ignored to the client's harm is refused."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from inkgpt.recipes.assistant.responder import Question

MAX_REPLIES = 32  # to one request: its prompts times `n`
COMPLETION_TOKENS = 16  # OpenAI's default for a text completion

Penalty = Annotated[float, Field(ge=-2, le=2)]
Count = Annotated[int, Field(ge=1, le=2**31)]
Rivals = Annotated[int, Field(ge=0, le=20)]
Stop = Annotated[str, Field(min_length=1, max_length=128)]
Ids = Annotated[list[int], Field(min_length=1, fail_fast=True)]


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)


class Part(BaseModel):
    type: Literal["text"]
    text: str


class Function(BaseModel):
    name: str
    arguments: str


class ToolCall(BaseModel):
    id: str = ""
    type: Literal["function"] = "function"
    function: Function


class Message(BaseModel):
    """Other keys are dropped, since clients send back the whole message that they were given."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[Part], Field(fail_fast=True)] | None = None
    name: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def has_content(self) -> "Message":
        if self.content is None and not self.tool_calls:
            raise ValueError("a message needs content")
        return self

    def plain(self) -> dict[str, Any]:
        text = "".join(part.text for part in self.content) if isinstance(self.content, list) else self.content
        role = "system" if self.role == "developer" else self.role
        return self.model_dump(exclude_none=True) | {"role": role, "content": text or ""}


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Request(Strict):
    model: str | None = None
    max_tokens: Count | None = None
    n: Annotated[int, Field(ge=1, le=MAX_REPLIES)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    logit_bias: Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=1024)] | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=16)] | None = None
    seed: int | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    user: str | None = None
    # Beyond OpenAI's, under the names that other open servers use.
    top_k: Annotated[int, Field(ge=0, le=2**31)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.1, le=10)] | None = None
    min_tokens: Annotated[int, Field(ge=0)] | None = None

    @field_validator("top_p")
    @classmethod
    def at_least_one_token(cls, top_p: float | None) -> float | None:
        return 1e-9 if top_p == 0 else top_p

    def fields(self, max_new_tokens: int | None) -> dict[str, Any]:
        same = "temperature top_p top_k min_p repetition_penalty frequency_penalty presence_penalty logit_bias seed"
        fields = self.model_dump(include=set(same.split())) | {
            "max_new_tokens": max_new_tokens,
            "min_new_tokens": self.min_tokens,
            "stop_strings": self.stop,
            "num_return_sequences": self.n,
        }
        return {name: value for name, value in fields.items() if value is not None}


class TextFormat(Strict):
    type: Literal["text"]


class ChatRequest(Request):
    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True)]
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: Rivals | None = None
    tools: Annotated[list[dict[str, Any]], Field(fail_fast=True)] | None = None
    tool_choice: Literal["auto", "none"] | None = None
    parallel_tool_calls: Literal[True] | None = None
    response_format: TextFormat | None = None
    modalities: list[Literal["text"]] | None = None
    # These have no bearing on the reply.
    store: Any = None
    metadata: Any = None
    service_tier: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None

    def question(self) -> Question:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return Question(
            [[message.plain() for message in self.messages]],
            self.fields(self.max_completion_tokens or self.max_tokens),
            tools=None if self.tool_choice == "none" else self.tools,
            top_logprobs=(self.top_logprobs or 0) if self.logprobs else None,
            streamed=bool(self.stream),
        )


class TextRequest(Request):
    prompt: str | Ids | Annotated[list[str | Ids], Field(min_length=1, fail_fast=True)]
    logprobs: Rivals | None = None
    echo: Literal[False] | None = None
    best_of: Literal[1] | None = None
    suffix: Literal[""] | None = None

    def question(self) -> Question:
        prompts: Any = [self.prompt] if isinstance(self.prompt, str) or isinstance(self.prompt[0], int) else self.prompt
        if (replies := len(prompts) * (self.n or 1)) > MAX_REPLIES:
            raise ValueError(f"the request asks for {replies} replies, and the limit is {MAX_REPLIES}")
        fields = self.fields(self.max_tokens or COMPLETION_TOKENS)
        return Question(prompts, fields, top_logprobs=self.logprobs, streamed=bool(self.stream))
