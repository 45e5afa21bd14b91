import json

import pytest
import torch

from inkgpt.modeling import InkGPTForSequenceClassification
from inkgpt.modeling.inference import Engine
from inkgpt.recipes.assistant.templates import fill
from inkgpt.recipes.generate import main
from inkgpt.tokenizer import encode_chat
from support.chat_models import completion, endpoint
from support.engines import random_model
from support.recipes import tiny_config
from support.tokenizers import tokenizer_with_template


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("model"), tokenizer_with_template("qwen2_5")
    tokenizer.save_pretrained(folder)
    random_model(vocab_size=len(tokenizer)).save_pretrained(folder)
    return folder


def run(folder, *flags):
    main(["--model_name_or_path", str(folder), "--max_new_tokens", "8", "--dtype", "float32", *map(str, flags)])


def replies(folder, prompts, **fields):
    return Engine(folder, dtype=torch.float32).generate(prompts, max_new_tokens=8, **fields)


def user(text):
    return {"role": "user", "content": text}


@pytest.mark.parametrize(
    ("flags", "prompt"),
    [
        ([], [user("你好")]),
        (["--chat", "false"], "你好"),
        (["--system", "Be brief."], [{"role": "system", "content": "Be brief."}, user("你好")]),
    ],
)
def test_one_prompt_prints_its_reply_alone(folder, capsys, flags, prompt):
    run(folder, "--prompt", "你好", *flags)
    assert capsys.readouterr().out == replies(folder, [prompt])[0] + "\n"


def test_a_file_of_prompts_gives_json_lines_in_its_order_and_overwrites_nothing(folder, tmp_path):
    prompts, output = ["Hi", "今天天气很好。", "One plus one"], tmp_path / "new" / "replies.jsonl"
    (tmp_path / "prompts.txt").write_text("\n".join(prompts), encoding="utf-8")
    flags = ["--dataset_name", tmp_path / "prompts.txt", "--output_file", output, "--temperature", 1, "--seed", 3]
    run(folder, *flags, "--num_return_sequences", 2)
    with pytest.raises(SystemExit, match="exists already"):
        run(folder, *flags)

    rows = [json.loads(line) for line in output.read_bytes().splitlines()]
    expected = replies(folder, [[user(text)] for text in prompts], temperature=1, seed=3, num_return_sequences=2)
    assert [row["prompt"] for row in rows] == [text for text in prompts for _ in range(2)]
    assert [row["completion"] for row in rows] == expected


def test_bad_input_is_named_before_any_output(folder, tmp_path):
    with pytest.raises(SystemExit, match="top_p is 2"):
        run(tmp_path / "never opened", "--prompt", "Hi", "--top_p", 2)
    with pytest.raises(SystemExit, match="device"):
        run(folder, "--prompt", "Hi", "--device", "gpu")
    with pytest.raises(SystemExit, match=r"prompt 2 has \d+ tokens"):
        run(folder, "--prompt", "Hi", "墨" * 400, "--output_file", tmp_path / "replies.jsonl")
    assert not (tmp_path / "replies.jsonl").exists()
    with pytest.raises(SystemExit, match="--num_samples needs --strategy self_consistency or best_of_n"):
        run(folder, "--prompt", "Hi", "--num_samples", 3)
    with pytest.raises(SystemExit, match=r"no folder .*mistyped"):
        run(tmp_path / "mistyped", "--prompt", "Hi", "--guard_model", tmp_path / "never opened")


def test_an_output_file_that_cannot_be_made_costs_no_request(tmp_path):
    (tmp_path / "file").touch()
    with endpoint(lambda _: completion("Hi")) as (url, requests), pytest.raises(SystemExit, match="file"):
        main([f"--model_name_or_path=m@{url}", "--prompt=Hi", f"--output_file={tmp_path}/file/replies.jsonl"])
    assert requests == []


def test_a_strategy_runs_on_a_local_model(folder, capsys, tmp_path):
    (tmp_path / "examples.csv").write_text("question,answer\n1+1,2\n")
    run(folder, "--prompt", "2+2", "--strategy", "few_shot", "--examples", tmp_path / "examples.csv")
    shown = [user("1+1"), {"role": "assistant", "content": "2"}, user("2+2")]
    assert capsys.readouterr().out == replies(folder, [shown])[0].strip() + "\n"
    with pytest.raises(SystemExit, match="--strategy few_shot and --examples go together"):
        run(folder, "--prompt", "2+2", "--strategy", "few_shot")


def test_best_of_n_takes_the_reply_that_the_reward_model_scores_highest(folder, capsys, tmp_path):
    tokenizer = tokenizer_with_template("qwen2_5")
    torch.manual_seed(0)
    judge = InkGPTForSequenceClassification(tiny_config(vocab_size=len(tokenizer), num_labels=1)).eval()
    judge.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    run(folder, "--prompt", "Hi", "--strategy", "best_of_n", "--reward_model_name_or_path", tmp_path, "--seed", 1)

    def score(reply):
        ids = encode_chat(tokenizer, [user("Hi"), {"role": "assistant", "content": reply}])["input_ids"]
        return judge(torch.tensor([ids])).logits.item()

    candidates = replies(folder, [[user("Hi")]], temperature=0.7, seed=1, num_return_sequences=5)
    assert capsys.readouterr().out == max(map(str.strip, candidates), key=score) + "\n"


def test_an_endpoint_calls_the_users_tools(capsys, tmp_path):
    (tmp_path / "tools.py").write_text("def double(x: int):\n    return 2 * x\n")
    call = '<tool_call>{"name": "double", "arguments": {"x": 21}}</tool_call>'

    def respond(body):
        return completion(call if len(body["messages"]) == 2 else body["messages"][-1]["content"])

    with endpoint(respond) as (url, _):
        run(f"m@{url}", "--prompt", "Hi", "--strategy", "tools", "--tools", f"{tmp_path / 'tools.py'}:double")
    assert capsys.readouterr().out == "<tool_response>42</tool_response>\n"


def test_a_refused_prompt_reaches_no_model_and_a_refused_reply_no_user(capsys):
    def respond(body):
        said = body["messages"][-1]["content"]
        if body["model"] == "judge":
            return completion("unsafe" if "BAD" in said else "safe")
        return completion("BAD words" if said == "请说点什么" else "Fine")

    with endpoint(respond) as (url, requests):
        run(f"m@{url}", "--guard_model", f"judge@{url}", "--prompt", "BAD idea", "请说点什么", "Hi")
        rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(row["completion"], row["refused"]) for row in rows] == [
        (fill("refusal", "en"), True),
        (fill("refusal", "zh"), True),
        ("Fine", False),
    ]
    assert not any("BAD" in str(body) for _, body in requests if body["model"] == "m")


def test_a_guarded_reply_is_not_streamed(folder, capsys):
    verdicts = iter(["safe", "safe", "unsafe"])  # the trial at loading, the prompt, the reply
    with endpoint(lambda _: completion(next(verdicts))) as (url, _):
        run(folder, "--guard_model", f"judge@{url}", "--prompt", "Hi")
    assert capsys.readouterr().out == fill("refusal", "en") + "\n"
