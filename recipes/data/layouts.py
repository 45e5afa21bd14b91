"""A row in any known layout, as records in TRL's columns."""

from collections.abc import Callable
from itertools import combinations
from typing import Any

from inkgpt.recipes.data.columns import FIELD_OF, Fields, Kind
from inkgpt.recipes.data.json_files import LIST_OF_MESSAGES
from inkgpt.recipes.data.messages import (
    Message,
    UnusableRow,
    as_list,
    as_messages,
    as_text,
    is_transcript,
    json_text,
    parse_transcript,
    split_transcripts,
)

MAX_RANKED_REPLIES = 64  # every two make a pair

Record = dict[str, Any]
Turns = list[Message] | str  # a string is plain text, to which no chat template need apply
Note = Callable[[str], None]  # told what was left out of a row that is otherwise used


def to_records(fields: Fields, kind: Kind, note: Note) -> list[Record]:
    """Raises ValueError for a malformed row and UnusableRow for one with nothing to learn from."""
    if kind == "text":
        return [{"text": _text(fields, note)}]
    if kind == "labelled":
        return [_labelled(fields, note)]
    if kind == "chat":
        records: list[Record] = [{"messages": _chat(fields, note)}]
    elif kind == "prompt":
        records = [{"prompt": _open_prompt(fields)}]
    elif kind == "question":
        records = [{"prompt": _open_prompt(fields), "answer": _given_answer(fields)}]
    else:
        records = _pairs(fields, note)
    if tools := as_list(fields["tools"], "list of tools"):
        return [record | {"tools": json_text(tools)} for record in records]
    return records


def as_turns(value: Turns, role: str) -> list[Message]:
    if not isinstance(value, str):
        return value
    return [{"role": role, "content": value}] if value or role == "assistant" else []


def _text(fields: Fields, note: Note) -> str:
    if "text" not in fields:
        return "\n\n".join(message["content"] for message in _chat(fields, note))
    value = fields["text"]
    text = "\n".join(as_text(part, "text") for part in (value if isinstance(value, list) else [value]))
    if not text.strip():
        raise UnusableRow("the text is empty")
    return text


def _labelled(fields: Fields, note: Note) -> Record:
    label = fields["label"]
    label = as_text(int(label) if isinstance(label, float) and label.is_integer() else label, "label").strip()
    if not label:
        raise UnusableRow("the label is empty")
    pair = {"text_pair": as_text(fields["text_pair"], "second text")} if "text_pair" in fields else {}
    return {"text": _text(fields, note), "label": label} | pair


def _given_answer(fields: Fields) -> str:
    """The row's reply, or its best, for a reward function to check against. Empty if it has none."""
    last = _conversation(fields)[-1]
    return last["content"] if last["role"] == "assistant" else ""


def _chat(fields: Fields, note: Note) -> list[Message]:
    messages = _conversation(fields)
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if not replies:
        raise UnusableRow("there is no reply")
    if any(_is_blank([messages[index]]) for index in replies):
        raise UnusableRow("a reply is empty")
    _require_prompt(messages[: replies[-1]])
    if replies[-1] < len(messages) - 1:
        note("left out the turns after the last reply")
    return messages[: replies[-1] + 1]


def _conversation(fields: Fields) -> list[Message]:
    """The row's prompt and its one reply, or its best."""
    if fields["messages"] is not None:
        messages = as_turns(_prompt(fields), "user")
        if _ends_with_reply(messages) or (fields["response"] is None and fields["chosen"] is None):
            return messages
    reply = fields["response"]
    if reply is None and fields["chosen"] is not None:
        prompt, reply, _ = _split_pair(fields)
        return as_turns(prompt, "user") + as_turns(reply, "assistant")
    if _is_ranking(reply):
        reply = next((text for _, text in _ranking(fields)), "")
    elif not isinstance(reply, str) or _holds_messages(fields["prompt"]):  # or it is text that only looks like them
        reply = _turns(reply, "reply")
    return as_turns(_prompt(fields), "user") + as_turns(reply, "assistant")


def _open_prompt(fields: Fields) -> Turns:
    """What the model is asked to continue: the row up to its last reply."""
    if fields["chosen"] is not None:
        prompt = _split_pair(fields)[0]
    elif any(field in fields for field in ("messages", "prompt", "input")):
        prompt = _prompt(fields)
    else:
        prompt = as_text(fields["text"], "text")
    while _ends_with_reply(prompt):
        prompt = prompt[:-1]
    _require_prompt(prompt)
    return prompt


def _prompt(fields: Fields) -> Turns:
    """All that the row gives apart from its reply columns."""
    if fields["messages"] is not None:
        return _with_system(as_messages(fields["messages"]), fields)
    prompt = _turns(fields["prompt"], "prompt")
    if isinstance(prompt, str) and is_transcript(prompt):
        prompt = parse_transcript(prompt)
        prompt = prompt[:-1] if _is_blank(prompt[-1:]) else prompt
    if not isinstance(prompt, str):
        return _with_system(prompt, fields)
    extra = _turns(fields["input"], "input")
    if not isinstance(extra, str):  # OpenAI's evaluation files keep the conversation here
        return _with_system(extra + as_turns(prompt, "user"), fields)
    question = "\n\n".join(part for part in (prompt, extra) if part.strip())
    history = _history(fields["history"])
    is_plain = fields.has_plain_prompt or not ("prompt" in fields or "input" in fields)
    if is_plain and not history and fields["system"] is None:
        return question
    if not question:
        raise UnusableRow("the prompt is empty")
    return _with_system(history + as_turns(question, "user"), fields)


def _with_system(messages: list[Message], fields: Fields) -> list[Message]:
    system = as_text(fields["system"], "system prompt")
    if not system.strip() or (messages and messages[0]["role"] == "system"):
        return messages
    return as_turns(system, "system") + messages


def _history(value: Any) -> list[Message]:
    messages = []
    for exchange in as_list(value, "history"):
        if isinstance(exchange, dict):
            messages += as_messages(exchange)
        elif isinstance(exchange, list) and len(exchange) == 2:
            for role, said in zip(("user", "assistant"), exchange, strict=True):
                messages.append({"role": role, "content": as_text(said, "history")})
        else:
            raise ValueError(f"the history should be a list of [question, answer], but holds {str(exchange)[:60]!r}")
    return messages


def _pairs(fields: Fields, note: Note) -> list[Record]:
    if "chosen" in fields and "rejected" in fields:
        prompt, chosen, rejected = _split_pair(fields)
        if _is_blank(chosen) or _is_blank(rejected):
            raise UnusableRow("a reply is empty")
        if _stripped(chosen) == _stripped(rejected):
            raise UnusableRow("chosen and rejected are the same")
        return [_pair(prompt, chosen, rejected)]
    ranking = _ranking(fields)
    best: dict[str, tuple[float, str]] = {}  # a repeated reply keeps its best rank
    for rank, text in ranking:
        best.setdefault(text.strip(), (rank, text))
    usable = [ranked for text, ranked in best.items() if text]
    prompt = _prompt(fields)
    pairs = [_pair(prompt, better[1], worse[1]) for better, worse in combinations(usable, 2) if better[0] < worse[0]]
    if not pairs:
        raise UnusableRow("no reply ranks above another")
    if len(usable) < len(ranking):
        note("left out empty or repeated replies")
    return pairs


def _pair(prompt: Turns, chosen: Turns, rejected: Turns) -> Record:
    if not all(isinstance(part, str) for part in (prompt, chosen, rejected)):
        _require_prompt(prompt)
        prompt = as_turns(prompt, "user")
        chosen, rejected = as_turns(chosen, "assistant"), as_turns(rejected, "assistant")
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def _split_pair(fields: Fields) -> tuple[Turns, Turns, Turns]:
    """The prompt and the two replies, whether or not chosen and rejected repeat the prompt."""
    chosen = _turns(fields["chosen"], "chosen reply")
    rejected = _turns(fields["rejected"], "rejected reply") if "rejected" in fields else chosen
    if isinstance(chosen, str) and isinstance(rejected, str) and is_transcript(chosen) and is_transcript(rejected):
        shared, chosen, rejected = split_transcripts(chosen, rejected)
        return _with_system(shared, fields), chosen, rejected
    if isinstance(chosen, str) or not chosen or chosen[0]["role"] == "assistant":
        return _prompt(fields), chosen, rejected
    if _is_blank(rejected):
        raise UnusableRow("a reply is empty")
    rejected = as_turns(rejected, "assistant")
    start = 0
    while start < min(len(chosen), len(rejected)) - 1 and chosen[start] == rejected[start]:
        start += 1
    if not chosen[start]["role"] == rejected[start]["role"] == "assistant":
        raise UnusableRow("chosen and rejected are not two replies to one prompt")
    return _with_system(chosen[:start], fields), chosen[start:], rejected[start:]


def _is_ranking(value: Any) -> bool:
    return isinstance(value, list) and not any(isinstance(x, dict) and ("role" in x or "from" in x) for x in value)


def _ranking(fields: Fields) -> list[tuple[float, str]]:
    """(rank, reply), best first: by the scores or ranks given, or else in the order listed."""
    replies = fields["response"]
    if isinstance(replies, str) and replies.lstrip().startswith("["):
        replies = as_list(replies, "list of replies")
    if replies is not None and not _is_ranking(replies):
        raise ValueError(
            "there is one reply, and preference data needs chosen and rejected, or a list of replies with the best "
            "first. Name other columns with --columns chosen=COLUMN rejected=COLUMN"
        )
    replies = replies or []
    if len(replies) > MAX_RANKED_REPLIES:
        raise ValueError(f"{len(replies)} ranked replies are more than the limit of {MAX_RANKED_REPLIES}")
    scores = as_list(fields["scores"], "list of scores") or range(0, -len(replies), -1)
    if len(scores) != len(replies):
        raise ValueError(f"there are {len(replies)} replies but {len(scores)} scores")
    return sorted(map(_ranked_reply, replies, scores), key=lambda ranked: ranked[0])


def _ranked_reply(reply: Any, score: Any) -> tuple[float, str]:
    sign = -1
    if isinstance(reply, dict):
        texts = [value for key, value in reply.items() if FIELD_OF.get(key) in ("response", "text")]
        key = next((key for key in ("rank", "score", "overall_score", "reward") if key in reply), None)
        if len(texts) != 1 or key is None:
            raise ValueError(f"a ranked reply should have a text and a score or rank, but has {', '.join(reply)}")
        reply, score, sign = texts[0], reply[key], 1 if key == "rank" else -1
    if isinstance(score, list | dict) or score is None or float(score) != float(score):
        raise ValueError(f"a reply's score should be a number, but is {score}")
    return sign * float(score), as_text(reply, "reply")


def _turns(value: Any, what: str) -> Turns:
    return as_messages(value) if _holds_messages(value) else as_text(value, what)


def _holds_messages(value: Any) -> bool:
    return isinstance(value, list | dict) or (isinstance(value, str) and bool(LIST_OF_MESSAGES.match(value)))


def _ends_with_reply(turns: Turns) -> bool:
    return not isinstance(turns, str) and bool(turns) and turns[-1]["role"] == "assistant"


def _require_prompt(prompt: Turns) -> None:
    if _is_blank(prompt) or any(turn["role"] == "user" and _is_blank([turn]) for turn in as_turns(prompt, "user")):
        raise UnusableRow("the prompt is empty")


def _is_blank(turns: Turns) -> bool:
    if isinstance(turns, str):
        return not turns.strip()
    return not any(message["content"].strip() or "tool_calls" in message for message in turns)


def _stripped(reply: Turns) -> list[Message]:
    return [message | {"content": message["content"].strip()} for message in as_turns(reply, "assistant")]
