import json
import re
from typing import Literal

import pytest

from inkgpt.recipes.assistant.strategies import BestOfN, ChainOfThought, FewShot, SelfConsistency, final_answer
from inkgpt.recipes.assistant.templates import turn
from inkgpt.recipes.assistant.tools import UseTools
from inkgpt.recipes.assistant.tree_of_thoughts import TreeOfThoughts
from support.chat_models import ScriptedModel


@pytest.mark.parametrize(
    ("text", "final"),
    [
        ("3 boxes of 400.\n**Answer:** $1,200.00", "1200"),
        ("所以答案：１２００ 元。", "1200"),
        ("The answer is 3 * 400 = 1200.", "1200"),
        ("First 3.\nSo from 5 she has -2.50 left.", "-2.5"),
        ("\\boxed{1/3}", "1/3"),
        ("Answer: Paris.", "paris"),
        ("Answer: 2 and 5", "2 and 5"),
    ],
)
def test_final_answer(text, final):
    assert final_answer(text) == final


def test_examples_come_after_the_system_message_and_templates_follow_the_language():
    model, system = ScriptedModel(lambda *_: "ok"), turn("system", "Be brief.")
    FewShot([("1+1", "2")]).answer(model, [[system, turn("user", "2+2")]])
    ChainOfThought().answer(model, ["What is {x}?", "鸡兔同笼"])
    assert model.seen[0] == [system, turn("user", "1+1"), turn("assistant", "2"), turn("user", "2+2")]
    assert re.fullmatch(r"What is \{x\}\?\s+Think step by step.*", model.seen[1][0]["content"])
    assert re.fullmatch(r"鸡兔同笼\s+请一步一步.*", model.seen[2][0]["content"])


def test_chains_vote_by_their_answers_however_written():
    chains = ["Answer: 7", "", "", "", "It is 1,000 in all.", "Answer: $1000.0"]
    (answer,) = SelfConsistency(6).answer(ScriptedModel(lambda _, number: chains[number]), "How many?")
    assert (answer.text, answer.final, answer.trace) == (chains[4], "1000", tuple(chains))
    with pytest.raises(ValueError, match="temperature above 0"):
        SelfConsistency().answer(ScriptedModel(), "How many?", temperature=0)


def test_best_of_n_scores_each_reply_with_its_own_question():
    def closeness(questions, replies):
        return [-abs(int(asked[-1]["content"]) - int(reply)) for asked, reply in zip(questions, replies, strict=True)]

    answers = BestOfN(closeness, 4).answer(ScriptedModel(lambda _, number: str(10 * number)), ["12", "29"])
    assert [answer.text for answer in answers] == ["10", "30"]


# The puzzle: pay an amount with at most three coins. Taking the largest coin that fits is the classic wrong way.
COINS = (1, 7, 10)


def left_to_pay(question, coins):
    return int(re.search(r"\d+", question)[0]) - sum(map(int, coins))


def is_paid(question, coins):
    return left_to_pay(question, coins) == 0


def coin_model():
    """It proposes every coin, and likes a path the more the less is left to pay."""

    def rate(messages):
        amount, *coins = map(int, re.findall(r"\d+", messages[0]["content"]))
        promise = sum(coins) / amount if sum(coins) <= amount else 0
        return {"Yes": promise, "No": 1 - promise}

    return ScriptedModel(lambda _, number: f"{COINS[number]}\nand some chatter", rate)


def test_tree_search_solves_puzzles_that_greedy_choice_cannot():
    puzzles = ["Pay 14.", "Pay 15.", "Pay 9.", "Pay 27.", "Pay 4."]  # the last cannot be done

    def solved(breadth):
        answers = TreeOfThoughts(breadth, depth=3, budget=100, check=is_paid).answer(coin_model(), puzzles)
        assert all(is_paid(puzzle, one.text.split()) for puzzle, one in zip(puzzles, answers, strict=True) if one.text)
        return [bool(answer.text) for answer in answers]

    assert solved(breadth=1) == [False, False, True, True, False]
    assert solved(breadth=6) == [True, True, True, True, False]


@pytest.mark.parametrize("budget", [3, 7, 12])
def test_tree_search_keeps_to_its_budget(budget):
    model = coin_model()
    TreeOfThoughts(breadth=3, depth=20, budget=budget, check=is_paid).answer(model, "Pay 999.")
    assert len(model.seen) == budget // 3 * 3


def test_without_a_checker_the_best_rated_answer_wins_and_an_unfinished_path_is_concluded():
    def reply(messages, number):
        if messages[-1]["content"].startswith("Now write"):
            return "Answer: 3"
        return ["Answer: 1", "Think."][number] if len(messages) == 1 else "Answer: 2"

    model, ratings = ScriptedModel(reply), {"Answer: 1": 0.4, "Think.": 0.6, "Answer: 2": 0.9}
    (answer,) = TreeOfThoughts(proposals=2, score=lambda _, path: ratings[path[-1]]).answer(model, "?")
    assert answer.trace == ("Think.", "Answer: 2")
    (answer,) = TreeOfThoughts(proposals=2, depth=1, score=lambda _, path: path == ("Think.",)).answer(model, "?")
    assert answer.trace == ("Think.", "Answer: 3")


def divide(a: float, b: float, rounding: Literal["down"] | None = None) -> float:
    """Divide a by b."""
    return a // b if rounding else a / b


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


@pytest.mark.parametrize(
    ("written", "result"),
    [
        (call("divide", a=7, b=2) + " so it is 99", "3.5"),
        (call("divide", a=7, b=2, rounding="down").removesuffix("</tool_call>"), "3"),
        (call("divide", a=7, b=0), "error: ZeroDivisionError"),
        (call("divide", a="7", b=2), "error: TypeError: a must be float"),
        (call("divide", a=7, b=2, rounding="up"), "error: TypeError: rounding must be"),
        (call("divide", a=7), "error: TypeError: missing"),
        (call("eval", source="7 / 2"), "error: the functions are divide"),
        ("<tool_call>divide(7, 2)</tool_call>", "error: a call is JSON"),
    ],
)
def test_a_calls_result_or_fault_goes_back_to_the_model(written, result):
    model = ScriptedModel(lambda messages, _: written if len(messages) == 2 else messages[-1]["content"])
    (answer,) = UseTools([divide]).answer(model, "7 over 2?")
    assert answer.text.startswith(f"<tool_response>{result}")
    assert "divide(a: float, b: float" in model.seen[0][0]["content"]
    assert "99" not in model.seen[1][2]["content"]


def test_a_tool_that_could_not_be_called_is_refused_at_once():
    async def later(): ...

    def hidden(value: "NotImported"): ...  # noqa: F821

    for tool, cause in ((later, "later is async"), (hidden, "hidden cannot be read.*NotImported")):
        with pytest.raises(ValueError, match=cause):
            UseTools([tool])


def test_a_model_that_never_stops_calling_is_stopped():
    calls = []

    def ping():
        calls.append(1)

    model = ScriptedModel(lambda *_: "Again. " + call("ping") * 2)
    (answer,) = UseTools([ping], max_calls=3).answer(model, "Go")
    assert (len(calls), len(model.seen), answer.text) == (3, 3, "Again.")
