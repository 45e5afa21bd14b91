import asyncio
import io
import json
import os
import random
from concurrent.futures import ThreadPoolExecutor

import gradio
import pytest

from inkgpt.modeling.inference import sampling
from inkgpt.recipes import chat
from inkgpt.recipes.assistant.conversation import whole_exchanges
from inkgpt.recipes.assistant.history import trimmed
from inkgpt.recipes.assistant.page import CompareTab, Visit
from inkgpt.recipes.assistant.terminal import typed_messages
from inkgpt.recipes.assistant.votes import Candidate, VoteFile
from inkgpt.recipes.data import load_records
from support.serving import chat_model, responding, saved_chat_model

QUESTION = [{"role": "user", "content": "你好\u2028?"}]
GOOD, BAD = Candidate("one", "good\n"), Candidate("two", "bad")


def test_history_loses_the_fewest_whole_turns_and_never_the_system_message_or_the_question():
    picker = random.Random(0)

    def message(role):
        return {"role": role, "content": "x" * picker.randint(1, 9)}

    for _ in range(200):
        system, room = [message("system")] * picker.randint(0, 1), picker.randint(0, 60)
        turns = [message(role) for role in ["user", "assistant"] * picker.randint(0, 5) + ["user"]]

        def fits(messages, room=room):
            return sum(len(message["content"]) for message in messages) <= room

        expected = turns
        while len(expected) > 1 and not fits(system + expected):
            expected = expected[2:]
        assert trimmed(system + turns, fits) == system + expected


def test_the_terminal_remembers_trims_resets_and_outlives_a_message_that_is_too_long(tmp_path, monkeypatch, capsys):
    tokenizer, prompts = chat_model()[1], []
    ids = [*tokenizer.encode("好\x1b[2J"), tokenizer.eos_token_id]

    def pick(replies, _):
        prompts.extend(tokenizer.decode(reply.prompt) for reply in replies if not reply.tokens)
        return [ids[len(reply.tokens)] for reply in replies]

    typed = ["一", "", "two\\", "lines", "three " * 4, "墨" * 99, "/reset", "four", "/exit", "never"]
    monkeypatch.setattr(sampling, "pick", pick)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("\r\n".join(typed).encode("utf-8-sig")), "ascii"))
    flags = ["--compile=false", "--max_length=80", "--max_new_tokens=10", "--system=S"]
    chat.main([f"--model_name_or_path={saved_chat_model(tmp_path)}", *flags])

    def prompt(*texts):
        turns = [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]
        messages = [{"role": "system", "content": "S"}, *turns]
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)

    said = "好\x1b[2J"
    assert prompts[1:] == [
        prompt("一"),
        prompt("一", said, "two\nlines"),
        prompt("two\nlines", said, typed[4].strip()),
        prompt("four"),
    ]
    out, err = capsys.readouterr()
    assert out.splitlines() == [*["好[2J"] * 3, "  The first turn no longer fits in the model's context.", "好[2J"]
    assert "the limit is 79" in err


def test_piped_input_that_ends_in_a_backslash_loses_no_message(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("one\ntwo\\\nthree\\\n"))
    assert list(typed_messages()) == ["one", "two\nthree"]


def test_a_base_model_is_refused_with_what_to_do(tiny_base):
    with pytest.raises(SystemExit, match=r"no chat template.*inkgpt sft"):
        chat.main([f"--model_name_or_path={tiny_base}"])


def test_a_model_compared_with_itself_gives_two_replies():
    with responding(*chat_model(), max_new_tokens=20) as responder:
        first, second = asyncio.run(whole_exchanges(QUESTION, [responder, responder]))
    assert first.reply != second.reply


def test_either_model_may_be_on_either_side_and_the_vote_follows_it(tmp_path):
    votes = VoteFile(tmp_path / "votes.jsonl")

    async def vote_for_a():
        visit = Visit()
        async for _ in tab.send("Hello", visit):
            pass
        await tab.vote(0, visit)

    with (
        responding(*chat_model(), max_new_tokens=1, temperature=0) as brief,
        responding(*chat_model(), max_new_tokens=9, temperature=0) as wordy,
        gradio.Blocks(analytics_enabled=False),
    ):
        tab = CompareTab([("brief", brief), ("wordy", wordy)], votes)
        for _ in range(30):
            asyncio.run(vote_for_a())
    saved = [json.loads(line) for line in votes.saved().splitlines()]
    longer_won = {
        (len(vote["chosen"][0]["content"]) > len(vote["rejected"][0]["content"]), vote["chosen_model"])
        for vote in saved
    }
    assert longer_won == {(True, "wordy"), (False, "brief")}


def test_votes_from_several_pages_are_all_kept_and_their_folder_is_a_data_set(tmp_path):
    pages = [VoteFile(tmp_path / "votes.jsonl") for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: pages[n % 4].add([{"role": "user", "content": f"{n}"}], GOOD, BAD), range(24)))
    prompts = load_records(str(tmp_path), "preference")["prompt"]
    assert sorted(int(prompt[0]["content"]) for prompt in prompts) == list(range(24))


def test_a_failed_write_leaves_the_file_whole_and_an_edited_one_is_added_to(tmp_path, monkeypatch):
    path = tmp_path / "votes.jsonl"
    VoteFile(path).add(QUESTION, GOOD, BAD)
    path.write_bytes(edited := b"\xef\xbb\xbf" + path.read_bytes().rstrip())
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: (tmp_path / "gone").stat())
        with pytest.raises(OSError, match="gone"):
            VoteFile(path).add(QUESTION, GOOD, BAD)
    assert path.read_bytes() == edited
    VoteFile(path).add(QUESTION, BAD, GOOD)
    assert [json.loads(line)["chosen_model"] for line in path.read_bytes().splitlines()] == ["one", "two"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("votes.csv", b"", "must end in .jsonl"),
        ("other.jsonl", b'\n{"text": "a"}\n', "line 2, is not a vote"),
        ("wide.jsonl", '{"chosen": "a", "rejected": "b"}'.encode("utf-16"), "line 1, is not a vote in UTF-8"),
    ],
)
def test_a_file_that_a_vote_would_spoil_is_refused(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        VoteFile(tmp_path / name)
