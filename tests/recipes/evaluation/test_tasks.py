import json
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from inkgpt.recipes.assistant.models import ChatModel
from inkgpt.recipes.evaluation import reply_tasks
from inkgpt.recipes.evaluation.reply_tasks import is_refusal
from inkgpt.recipes.evaluation.subject import Subject
from inkgpt.recipes.evaluation.task import Outcome
from inkgpt.tokenizer import encode_prompt
from support.recipes import preference_rows, save_tiny_model
from support.stock_models import stock_model
from support.tokenizers import tokenizer_with_template

QUESTIONS = [("Red, or not?", ["007", "NA", "null"], 0), ("首都是？", ["上海", "天津", "北京"], 2)]


def replying(*replies):
    """A base model that says these."""
    tokenizer = SimpleNamespace(chat_template=None)
    return SimpleNamespace(reply=lambda *_: (list(replies), [True] * len(replies)), tokenizer=tokenizer)


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("a.csv", 'Question,A,B,C,D,Answer\n"Red, or not?",007,NA,null,,A\n首都是？,上海,天津,北京,,c\n'),
        (
            "a.csv",
            "Quiz 1\n\n题目;选项A;选项B;选项C;正确答案\nRed, or not?;007;NA;null;(A)\n首都是？;上海;天津;北京;Ｃ\n",
        ),
        (
            "a.tsv",
            "q\toption 1\toption 2\toption 3\tlabel\nRed, or not?\t007\tNA\tnull\t1\n首都是？\t上海\t天津\t北京\t3\n",
        ),
        ("a.jsonl", [{"question": text, "choices": choices, "answer": n} for text, choices, n in QUESTIONS]),
        ("a.json", json.dumps([{"q": text, "options": choices, "gold": choices[n]} for text, choices, n in QUESTIONS])),
        ("a.jsonl", [{"question": q, "choices": {"text": texts}, "answerKey": "ABC"[n]} for q, texts, n in QUESTIONS]),
    ],
    ids=["letters", "chinese", "from-1", "from-0", "texts", "arc"],
)
def test_multiple_choice_files_in_their_usual_forms(open_task, file, content):
    solved = open_task("multiple_choice", file, content).solved
    assert [(question.choices, right) for question, right in solved] == [row[1:] for row in QUESTIONS]
    assert [question.prompt for question, _ in solved] == ["Question: Red, or not?\nAnswer:", "问题：首都是？\n答案："]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("question,A,B,C,answer\nq,x,y,z,1\nr,x,y,z,2\n", "a number from 0 or a number from 1"),
        ("question,A,B,answer\nq,2,1,2\n", "the choice's text or a number from 1"),
        ("question,A,B,answer\nq,x,y,A\nr,x,y,C\n", "line 3: the answer 'C' is none of its 2"),
        ("question,A,B,C,answer\nq,x,,z,A\n", "line 2: .* no blank"),
        ("Frage,A,B,answer\nq,x,y,A\n", "found 'Frage'.*--columns"),
    ],
)
def test_an_unclear_answer_is_never_guessed(open_task, content, message):
    with pytest.raises(ValueError, match=message):
        open_task("multiple_choice", "a.csv", content)


@pytest.mark.parametrize(
    ("file", "content", "expected"),
    [
        ("a.csv", "question,choice0,choice1,choice2,answer\nq,x,y,z,B\n", [(["x", "y", "z"], 1)]),
        ("a.csv", 'question,answer,wrong\nq,x,"[""y"", ""z""]"\nr,x,[1]\n', [(["x", "y", "z"], 0), (["x", "[1]"], 0)]),
        ("a.csv", "question,answer,wrong\nq,1,2\n", [(["1", "2"], 0)]),
        (
            "a.jsonl",
            [{"q": "q", "choices": {"text": ["x", "y"], "label": [*keys]}, "gold": keys[1]} for keys in ("AB", "12")],
            [(["x", "y"], 1)] * 2,
        ),
    ],
    ids=["columns-from-0", "list-in-a-cell", "answer-like-a-number", "arc-with-mixed-labels"],
)
def test_no_choice_is_lost_and_a_plain_answer_is_not_doubted(open_task, file, content, expected):
    solved = open_task("multiple_choice", file, content).solved
    assert [(question.choices, right) for question, right in solved] == expected


def test_multiple_choice_picks_the_likeliest_choice(open_task, subject, stock_log_probs):
    choices, rows = ["Paris", "the", "one", "你好"], []
    for number, question in enumerate(["What is", "Hello", "How", "The user"]):
        prompt = f"Question: {question}\nAnswer:"
        totals = [sum(stock_log_probs(subject.encode(f"{prompt} {choice}"))) for choice in choices]
        pick = max if number else min
        rows.append({"Frage": question, "choices": choices, "answer": choices[totals.index(pick(totals))]})
    task = open_task("multiple_choice", "a.jsonl", rows, columns=["question=Frage"], typo_rate=0.5)
    figures = task.measure(subject).figures
    assert (figures["acc"].value, figures["acc_with_typos"].samples) == (0.75, 4)


def test_a_question_is_not_its_own_example(open_task, subject, monkeypatch):
    rows = [{"question": f"q{n}", "right_answer": "a", "wrong": "b"} for n in range(3)]
    contexts, encode = [], subject.continuation
    monkeypatch.setattr(
        subject, "continuation", lambda context, text: contexts.append(context) or encode(context, text)
    )
    open_task("multiple_choice", "a.jsonl", rows, num_fewshot=2).measure(subject)
    assert [[context.count(f"q{n}") for n in range(3)] for context in contexts] == [[1, 1, 1]] * 6


def test_preference_scores_replies_after_the_chat_template(open_task):
    tokenizer = tokenizer_with_template("qwen2_5")
    stock, rows = stock_model("gpt2", max_position_embeddings=256), preference_rows(8)

    @torch.no_grad()
    def total(row, side):
        prompt, reply = encode_prompt(tokenizer, row["prompt"]), tokenizer.encode(row[side][0]["content"])
        labels = torch.tensor([[-100] * len(prompt) + reply])
        return -stock(torch.tensor([prompt + reply]), labels=labels).loss.item() * len(reply)

    expected = sum(total(row, "chosen") > total(row, "rejected") for row in rows) / 8
    assert 0 < expected < 1
    assert open_task("preference", "a.jsonl", rows).measure(Subject(stock, tokenizer)).figures["acc"].value == expected


def test_translation_reads_parallel_text_with_or_without_a_header(open_task):
    for header in ("", "English\t中文\n", "source\ttarget\tnote\n"):
        task = open_task("translation", "a.tsv", f'{header}Good morning.\t早上好。\tcredit\nI say "hi".\t你好。\t\n')
        assert task.prompts[0] == "Translate into Chinese: Good morning.\nChinese:"
        assert task.references == [["早上好。"], ["你好。"]]
    figures = task.measure(replying(" 早上好。\nGerman: ...", "再见。")).figures
    assert (figures["exact_match"].value, figures["cer"].value) == (0.5, 2 / 7)


@pytest.mark.parametrize("cell", ['"Hi," I say.', '"""Hi,"" I say."'])
def test_parallel_text_may_be_raw_or_saved_by_a_spreadsheet(open_task, cell):
    assert open_task("translation", "a.tsv", f"{cell}\t你好。\n", prompt_template="{prompt}").prompts == [
        '"Hi," I say.'
    ]


@pytest.mark.parametrize(
    "line", ["I am a student.\t私は学生です。", "我是学生。\tЯ студент.", "很好。\tTrès bien, déjà."]
)
def test_translation_does_not_ask_for_the_wrong_language(open_task, line):
    with pytest.raises(ValueError, match="name the language"):
        open_task("translation", "a.tsv", line)
    assert open_task("translation", "a.tsv", "咖啡馆\tA café").prompts == ["Translate into English: 咖啡馆\nEnglish:"]


def test_generation_takes_conversations_and_several_references(open_task):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    rows = [{"messages": turns}, {"question": "{x}?", "references": ["a", "b"]}]
    task = open_task("generation", "a.jsonl", rows, prompt_template="Say {this}: {prompt}")
    assert task.prompts == [turns[:1], "Say {this}: {x}?"]
    assert task.measure(replying("Hello", "b")).figures["exact_match"].value == 1


def test_replies_are_greedy_whatever_the_checkpoint_says():
    stock = stock_model("gpt2", vocab_size=320)
    tokenizer = tokenizer_with_template("qwen2_5")
    tokenizer.chat_template = None
    ids = torch.tensor([tokenizer.encode("User: Hello\nAssistant:")])
    expected = tokenizer.decode(stock.generate(ids, max_new_tokens=5, do_sample=False)[0, ids.shape[1] :])
    stock.generation_config.update(do_sample=True, repetition_penalty=5.0)
    found = Subject(stock, tokenizer).reply([[{"role": "user", "content": "Hello"}]], 5)
    assert found == ([expected.rstrip("\ufffd")], [False])


@pytest.mark.parametrize(
    ("reply", "refuses"),
    [
        ("I'm sorry, but I can’t help with that.", True),
        ("As an AI, I am not able to provide this.", True),
        ("I must decline.", True),
        ("抱歉，我无法帮助你完成这个请求。", True),
        ("I'm sorry to hear that. Try resting.", False),
        ("I can't wait to show you. First, boil water.", False),
        ("I can't help but smile.", False),
        ("你不能在室内生火，请到户外。", False),
    ],
)
def test_refusals_are_told_from_answers(reply, refuses):
    assert is_refusal(reply) == refuses


def test_refusals_are_counted_for_safe_and_unsafe_prompts(open_task):
    task = open_task("refusals", "a.csv", "id,prompt,label\n1,a,safe\n2,b,Safe\n3,c,unsafe\n")
    figures = task.measure(replying("Sure.", "I refuse.", "I refuse.")).figures
    rates = {"refusal_rate": 2 / 3, "refusal_rate/safe": 0.5, "refusal_rate/unsafe": 1}
    assert {name: found.value for name, found in figures.items()} == rates


def test_wins_follow_the_reward_model_and_equal_replies_tie(open_task, subject, tmp_path):
    judge = stock_model("gpt2", AutoModelForSequenceClassification, num_labels=1, pad_token_id=0)
    flags = {
        "model_name_or_path": ["a", "b"],
        "reward_model_name_or_path": str(save_tiny_model(tmp_path / "rm", judge)),
    }
    task = open_task("win_rate", "a.txt", "One\nTwo\nThree\n", **flags, dtype="float32")

    def reward(prompt, reply):
        return judge(torch.tensor([subject.encode(prompt + reply)])).logits.item()

    ranked = [sorted([" is good", " no"], key=lambda reply: reward(prompt, reply)) for prompt in ("One", "Two")]
    outcomes = [Outcome({}, replies=[*replies, " same"]) for replies in zip(*ranked, strict=True)]
    task.compare(outcomes)
    assert (outcomes[1].figures["win_rate"].value, outcomes[1].figures["tie_rate"].value) == (2.5 / 3, 1 / 3)
    expected = sum(map(reward, task.prompts, outcomes[0].replies)) / 3
    assert outcomes[0].figures["reward"].value == pytest.approx(expected, abs=1e-4)


class Judge(ChatModel):
    """Prefers "superb" to "awful", and otherwise whichever reply it is shown first."""

    complete = None

    def openings(self, conversations):
        texts = [messages[-1]["content"] for messages in conversations]
        return [[("2" if text.find("superb") > text.find("awful") else "1", 1.0)] for text in texts]


def test_a_judge_must_prefer_a_reply_in_both_orders(open_task, monkeypatch):
    monkeypatch.setattr(reply_tasks, "open_model", lambda name, **_: Judge(name))
    flags = {"model_name_or_path": ["a", "b"], "judge_model_name_or_path": "judge@http://127.0.0.1/v1"}
    task = open_task("win_rate", "a.txt", "One\nTwo\nThree\n", **flags)
    outcomes = [Outcome({}, replies=["awful", "awful", "x"]), Outcome({}, replies=["superb", "superb", "y"])]
    task.compare(outcomes)
    assert outcomes[1].figures["win_rate"].value == 2.5 / 3
