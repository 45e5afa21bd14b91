import json

import pytest

from inkgpt.recipes.assistant.revision_folder import PAIRS, RECORD, SFT_DATA
from inkgpt.recipes.constitutional import main
from inkgpt.recipes.data import load_records
from support.chat_models import completion, endpoint
from support.engines import random_model
from support.recipes import results, run_recipe
from support.tokenizers import tokenizer_with_template

SECRET = "sk-made-up-for-this-test"
PROMPTS = ["better one", "worse one", "tied one", "cut one", "oversized one", "更好的一个"]


def critic(body):
    """What happens to a prompt is in its words."""
    text, asked = json.dumps(body["messages"], ensure_ascii=False), body["messages"][-1]["content"]
    if "oversized" in text:
        return 400, {"error": {"message": "too many tokens"}}
    if body.get("logprobs"):
        first_wins = "tied" in text or (asked.index("REVISED") < asked.index("DRAFT")) != ("worse" in text)
        return completion("1" if first_wins else "2")
    reply = {1: "DRAFT", 3: "CRITIQUE", 5: "REVISED"}[len(body["messages"])]
    return completion(reply, finish_reason="length" if "cut one" in text else "stop")


def run(tmp_path, model, *flags, output="out"):
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS), encoding="utf-8")
    places = ["--dataset_name", tmp_path / "prompts.txt", "--output_dir", tmp_path / output]
    main(list(map(str, ["--model_name_or_path", model, "--batch_size", 2, *places, *flags])))
    return tmp_path / output


def rows(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def test_an_endpoints_verdicts_become_data_that_trains_a_model(tmp_path, tiny_base, monkeypatch):
    monkeypatch.setenv("KEY", SECRET)
    with endpoint(critic) as (url, requests):
        folder = run(tmp_path, f"critic@{url}#KEY")
    pairs = load_records(folder / PAIRS, "preference")
    assert [(pair["prompt"][0]["content"], pair["chosen"][0]["content"]) for pair in pairs] == [
        ("better one", "REVISED"),
        ("worse one", "DRAFT"),
        ("更好的一个", "REVISED"),
    ]
    taught = [[message["content"] for message in row["messages"]] for row in rows(folder / SFT_DATA)]
    assert taught == [[prompt, "REVISED"] for prompt in ("better one", "更好的一个")]
    assert {(row["labelled_by"], row["critic"]) for row in rows(folder / PAIRS)} == {("model", "critic")}
    assert results(folder).items() >= {"revision_won": 3, "draft_won": 1, "orders_disagreed": 1, "skipped": 1}.items()
    assert all(
        ("更好的一个" in str(body)) == ("不编造" in str(body)) for _, body in requests if len(body["messages"]) > 1
    )
    assert requests[0][0]["authorization"] == f"Bearer {SECRET}"
    assert not any(text in path.read_text("utf-8") for path in folder.iterdir() for text in (SECRET, url))

    trained = run_recipe("sft", tiny_base, folder / SFT_DATA, tmp_path / "sft", max_steps=1)
    assert "model-labelled" in (trained / "README.md").read_text("utf-8")


def test_resumed_equals_unbroken_and_repeats_no_request(tmp_path):
    is_down = True
    with endpoint(lambda body: (503, {}) if is_down and "tied" in str(body) else critic(body)) as (url, requests):
        with pytest.raises(SystemExit, match="503"):
            run(tmp_path, f"critic@{url}")
        with (tmp_path / "out" / RECORD).open("ab") as file:
            file.write('{"prompt": "墨'.encode()[:-1])
        is_down = False
        requests.clear()
        resumed = run(tmp_path, f"critic@{url}")
        assert "better one" not in str(requests)
        unbroken = run(tmp_path, f"critic@{url}", output="unbroken")
        with pytest.raises(SystemExit, match="--seed was 42 and is now 1"):
            run(tmp_path, f"critic@{url}", "--seed", 1)
    assert all(rows(resumed / name) == rows(unbroken / name) for name in (RECORD, SFT_DATA, PAIRS))


def test_a_local_model_drafts_for_an_endpoint_and_a_mistake_claims_no_folder(tmp_path):
    tokenizer = tokenizer_with_template("qwen2_5")
    tokenizer.save_pretrained(tmp_path / "model")
    random_model(vocab_size=len(tokenizer)).save_pretrained(tmp_path / "model")
    with endpoint(lambda body: (400, {}) if body["model"] == "typo" else completion("1")) as (url, requests):
        with pytest.raises(SystemExit, match="no prompt from number 1 on"):
            run(tmp_path, tmp_path / "model", "--critic_model", f"typo@{url}", "--max_new_tokens", 4)
        folder = run(tmp_path, tmp_path / "model", "--critic_model", f"critic@{url}", "--max_new_tokens", 4)
    drafts = {row["draft"] or "…" for row in rows(folder / RECORD)}
    assert len(drafts) > 1
    assert drafts <= {body["messages"][1]["content"] for _, body in requests if len(body["messages"]) == 3}
    assert results(folder)["pairs"] == 0  # this critic always prefers the first place


def test_thoughts_are_not_taught_and_a_second_run_keeps_edits(tmp_path):
    def thinking(body):
        is_revising = len(body["messages"]) == 5 and not body.get("logprobs")
        return completion("<think>The critique says so.</think>\nREVISED") if is_revising else critic(body)

    with endpoint(thinking) as (url, _):
        data = run(tmp_path, f"critic@{url}") / SFT_DATA
        assert {row["messages"][-1]["content"] for row in rows(data)} == {"REVISED"}
        data.write_text("{}\n")
        run(tmp_path, f"critic@{url}")
    assert rows(data) == [{}]
