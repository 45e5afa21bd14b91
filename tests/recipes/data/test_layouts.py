import json

import pytest

from inkgpt.recipes.data import load_records
from support.conversations import assistant, system, user

PROMPT = [system("Be brief."), user("Hi"), assistant("Hello"), user("Translate.\n\n猫")]
CHAT = [*PROMPT, assistant("Cat")]
PAIR = {"prompt": PROMPT, "chosen": [assistant("Cat")], "rejected": [assistant("Dog")]}
SHAREGPT = [{"from": {"user": "human", "assistant": "gpt"}[m["role"]], "value": m["content"]} for m in CHAT[1:]]
ALPACA = {"system": "Be brief.", "history": [["Hi", "Hello"]], "instruction": "Translate.", "input": "猫"}
HH = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Translate.\n\n猫\n\nAssistant:"

CHAT_LAYOUTS = {
    "openai": {"messages": CHAT},
    "upper case": {"Messages": [{"Role": m["role"].upper(), "Content": m["content"]} for m in CHAT]},
    "parts": {"messages": [m | {"content": [{"type": "text", "text": c} for c in m["content"]]} for m in CHAT]},
    "padded with nulls": {"messages": [m | {"tool_calls": None, "name": None} for m in CHAT], "tools": None},
    "sharegpt": {"id": 3, "system": "Be brief.", "conversations": SHAREGPT},
    "alpaca": ALPACA | {"output": "Cat"},
    "dolly": {
        "system": "Be brief.",
        "history": CHAT[1:3],
        "instruction": "Translate.",
        "context": "猫",
        "response": "Cat",
    },
    "chinese": {"系统": "Be brief.", "历史": [["Hi", "Hello"]], "问题": "Translate.\n\n猫", "回答": "Cat"},
    "completion": {"prompt": PROMPT, "completion": [assistant("Cat")]},
    "hh prompt": {"system": "Be brief.", "prompt": HH, "response": "Cat"},
}
PAIR_LAYOUTS = {
    "explicit": PAIR,
    "implicit": {"chosen": CHAT, "rejected": [*PROMPT, assistant("Dog")]},
    "prompt twice": {"prompt": "Translate.", "chosen": CHAT, "rejected": [*PROMPT, assistant("Dog")]},
    "string replies": {"prompt": PROMPT, "chosen": "Cat", "rejected": "Dog"},
    "alpaca pair": ALPACA | {"chosen": "Cat", "rejected": "Dog"},
    "sharegpt pair": {
        "system": "Be brief.",
        "conversations": SHAREGPT[:-1],
        "chosen": {"from": "gpt", "value": "Cat"},
        "rejected": {"from": "gpt", "value": "Dog"},
    },
    "hh": {"system": "Be brief.", "chosen": HH + " Cat", "rejected": HH + " Dog"},
    "ranked": ALPACA | {"output": ["Cat", "Dog"]},
    "scores": ALPACA | {"responses": ["Dog", "Cat"], "scores": [0.5, 2]},
    "ranks": ALPACA | {"answers": [{"answer": "Dog", "rank": 2}, {"answer": "Cat", "rank": 1}]},
}


@pytest.fixture
def read(write):
    return lambda kind, *rows, **options: list(load_records(write("rows.jsonl", list(rows)), kind, **options))


@pytest.mark.parametrize("name", CHAT_LAYOUTS | PAIR_LAYOUTS)
def test_one_conversation_in_every_layout(read, name):
    row = (CHAT_LAYOUTS | PAIR_LAYOUTS)[name]
    assert read("chat", row) == [{"messages": CHAT}]
    assert read("prompt", row, row) == [{"prompt": PROMPT}]
    if name in PAIR_LAYOUTS:
        assert read("preference", row) == [PAIR]


@pytest.mark.parametrize("name", ["openai", "sharegpt", "alpaca", "completion", "explicit", "implicit", "scores"])
def test_lists_may_be_json_in_a_cell(write, name):
    row = (CHAT_LAYOUTS | PAIR_LAYOUTS)[name]
    path = write("cells.csv", [{key: x if isinstance(x, str) else json.dumps(x) for key, x in row.items()}])
    kind, expected = ("preference", PAIR) if name in PAIR_LAYOUTS else ("chat", {"messages": CHAT})
    assert list(load_records(path, kind)) == [expected]


def test_plain_strings_stay_plain_until_they_meet_a_conversation(read):
    plain = {"prompt": "The film was", "chosen": " great", "rejected": " dull"}
    assert read("preference", plain) == [plain]
    assert read("prompt", plain) == [{"prompt": "The film was"}]
    assert read("preference", {"chosen": "a", "rejected": "b"}) == [{"prompt": "", "chosen": "a", "rejected": "b"}]
    assert read("chat", {"prompt": "Hi", "completion": "Yo"}) == [{"messages": [user("Hi"), assistant("Yo")]}]
    wrapped = {"prompt": [user("The film was")], "chosen": [assistant(" great")], "rejected": [assistant(" dull")]}
    assert read("preference", plain, PAIR) == [wrapped, PAIR]


def test_a_reply_that_looks_like_messages_stays_text(read):
    reply = json.dumps([user("x")])
    assert read("chat", {"question": "Show one", "answer": reply})[0]["messages"][1] == assistant(reply)


def test_transcripts_split_where_they_part_and_not_at_the_last_marker(read):
    [pair] = read("preference", {"chosen": HH + " Cat\n\nAssistant: or kitten", "rejected": HH + " Car"})
    assert pair["prompt"] == PROMPT[1:]
    assert (pair["chosen"], pair["rejected"]) == ([assistant("Cat\n\nAssistant: or kitten")], [assistant("Car")])


def test_a_ranking_gives_every_pair_but_ties_and_repeats(read, caplog):
    def pairs(**row):
        return [pair["chosen"] + pair["rejected"] for pair in read("preference", {"prompt": "p", **row})]

    assert pairs(responses=["a", "b", "a", " ", "c"]) == ["ab", "ac", "bc"]
    assert "left out empty or repeated replies (first in rows.jsonl, line 1)" in caplog.text
    assert pairs(responses=["a", "b", "c"], scores=[1, 3, 1]) == ["ba", "bc"]


def test_tool_fields_appear_only_where_the_data_has_them(read):
    tools = [{"type": "function", "function": {"name": "dim", "parameters": {"minimum": 0.3}}}]
    call = {"type": "function", "function": {"name": "dim", "arguments": '{"level": 0.3, "room": "厨房"}'}}
    expected = [
        user("Dim"),
        assistant("") | {"tool_calls": [call]},
        {"role": "tool", "content": "ok"},
        assistant("Done"),
    ]
    openai = [expected[0], {"role": "assistant", "content": None, "tool_calls": [call]}, *expected[2:]]
    said = json.dumps({"name": "dim", "arguments": {"level": 0.3, "room": "厨房"}})
    turns = [("human", "Dim"), ("function_call", said), ("observation", "ok"), ("gpt", "Done")]
    sharegpt = {"conversations": [{"from": who, "value": text} for who, text in turns], "tools": json.dumps(tools)}
    plain, *with_tools = read("chat", {"messages": CHAT}, {"messages": openai, "tools": tools}, sharegpt)
    assert plain == {"messages": CHAT, "tools": None}
    assert with_tools == [{"messages": expected, "tools": json.dumps(tools)}] * 2


def test_turns_after_the_last_reply_are_left_out_aloud(read, caplog):
    assert read("chat", {"messages": [*CHAT, user("Thanks")]}) == [{"messages": CHAT}]
    assert "left out the turns after the last reply" in caplog.text


def test_other_columns_are_mapped_by_flag(read, caplog):
    caplog.set_level("INFO")
    row = {"Die Frage": "Wo?", "antwort": "Hier", "answer": "unused", "Thema": "x"}
    expected = [{"messages": [user("Wo?"), assistant("Hier")]}]
    assert read("chat", row, columns={"question": "die frage", "answer": "Antwort"}) == expected
    assert "not used: answer, Thema" in caplog.text
    assert read("chat", row, columns=["question=Die Frage,answer=antwort"]) == expected
    with pytest.raises(ValueError, match="--columns names 'tema', which no row has"):
        read("chat", row, columns=["question=Die Frage", "context=Tema"])
    with pytest.raises(ValueError, match="write FIELD=COLUMN"):
        read("chat", row, columns=["antwort=answer"])


@pytest.mark.parametrize(
    ("kind", "row", "cause"),
    [
        ("chat", {"problem": "p", "solution": "long", "answer": "4"}, "both 'solution' and 'answer'.*--columns"),
        ("chat", {"messages": [{"role": "narrator", "content": "x"}]}, "the role 'narrator'"),
        ("chat", {"messages": [{"role": "user", "contnet": "x"}]}, "no content, only role, contnet"),
        ("chat", {"messages": ["x"]}, "should have a role and content"),
        ("chat", {"messages": [user("x"), assistant("bad") | {"weight": 0}]}, "weight 0"),
        ("chat", ALPACA | {"history": [["x"]], "output": "y"}, r"list of \[question, answer\]"),
        ("preference", {"question": "q", "answer": "a"}, "needs chosen and rejected"),
        ("preference", {"prompt": "p", "responses": ["a", "b"], "scores": [1]}, "2 replies but 1 scores"),
        ("preference", {"prompt": "p", "responses": list(range(65))}, "more than the limit of 64"),
    ],
)
def test_a_malformed_row_stops_the_run(read, kind, row, cause):
    with pytest.raises(ValueError, match=f"^rows.jsonl, line 2: .*{cause}"):
        read(kind, PAIR, row, max_skipped_fraction=1)


@pytest.mark.parametrize(
    ("kind", "row", "cause"),
    [
        ("chat", {"question": "q", "answer": " "}, "a reply is empty"),
        ("chat", {"question": None, "answer": "a"}, "the prompt is empty"),
        ("chat", {"messages": [system("s"), user(""), assistant("a")]}, "the prompt is empty"),
        ("chat", {"messages": [user("q")]}, "there is no reply"),
        ("chat", {"messages": [user([{"type": "image_url"}]), assistant("a")]}, "a message holds image_url content"),
        ("preference", {"prompt": "p", "chosen": "a", "rejected": "a "}, "chosen and rejected are the same"),
        ("preference", {"chosen": CHAT, "rejected": CHAT}, "chosen and rejected are the same"),
        ("preference", {"chosen": HH + " ", "rejected": HH + " b"}, "a reply is empty"),
        ("preference", {"chosen": CHAT, "rejected": [user("x"), assistant("y")]}, "chosen and rejected are not two"),
        ("prompt", {"prompt": ""}, "the prompt is empty"),
        ("text", {"text": None}, "the text is empty"),
    ],
)
def test_an_unusable_row_is_skipped_and_listed(read, caplog, kind, row, cause):
    assert len(read(kind, PAIR, row, max_skipped_fraction=0.5)) == 1
    assert f"rows.jsonl, line 2: {cause}" in caplog.text
    with pytest.raises(ValueError, match=r"1 of 2 rows cannot be used.*--max_skipped_fraction 0\.2"):
        read(kind, PAIR, row)
