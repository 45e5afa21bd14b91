"""The page in a real browser."""

import json
import shutil
import time
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect, sync_playwright
from transformers import AutoModelForSequenceClassification

from inkgpt.modeling.inference import sampling
from inkgpt.recipes import chat
from inkgpt.recipes.assistant import access
from inkgpt.recipes.assistant.checks import Checks
from inkgpt.recipes.assistant.guard import Guard
from inkgpt.recipes.assistant.votes import VoteFile
from inkgpt.recipes.data import load_records
from support.recipes import run_recipe
from support.serving import PATIENCE, chat_model, saved_chat_model, serving, wait_for

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
HTML = '<img src=x onerror="document.title=1"><b>bold</b> ![](x.png) **$$x$$** &lt; <|im_end|> 你好'


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """`inkgpt chat --web` with two models, whose tables differ in length so that a script can tell them apart."""
    folder, tokenizer = tmp_path_factory.mktemp("site"), chat_model()[1]
    first, second = (saved_chat_model(folder / name, spare_rows=n) for n, name in enumerate(("first", "second")))
    site = SimpleNamespace(votes=folder / "votes.jsonl", first=first, second=second, prompts=[])

    def pick(replies, logits):
        site.prompts += [tokenizer.decode(reply.prompt) for reply in replies if not reply.tokens]
        ids = [*tokenizer.encode(site.texts[logits.shape[1] - len(tokenizer)]), tokenizer.eos_token_id]
        return [ids[len(reply.tokens)] for reply in replies]

    @contextmanager
    def kept_open(*arguments):
        site.responders.append(stack.enter_context(open_responder(*arguments)))
        yield site.responders[-1]

    def listen(app, _, key):
        site.url = stack.enter_context(serving(app, key))

    site.responders, open_responder = [], chat.open_responder
    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch, sync_playwright() as playwright:
        patch.setattr(chat, "open_responder", kept_open)
        patch.setattr(access, "listen", listen)
        patch.setattr(Checks, "load", lambda *_: Checks(Guard(lambda texts: ["poison" in text for text in texts])))
        flags = {"model_name_or_path": first, "compare_with": second, "votes_file": site.votes, "compile": False}
        chat.main(["--web", "--port=0", *(f"--{name}={value}" for name, value in flags.items())])
        patch.setattr(sampling, "pick", pick)
        site.browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        expect.set_options(timeout=PATIENCE * 1000)
        yield site
        site.browser.close()


@contextmanager
def visit(site):
    with site.browser.new_context() as context:
        page, asked = context.new_page(), []
        page.on("request", lambda request: asked.append(request.url))
        page.goto(site.url)
        yield page
    assert all(url.startswith((site.url, "data:", "blob:")) for url in asked)


def say(page, tab, text):
    box = page.locator(f"#{tab}-box textarea")
    box.fill(text)
    box.press("Enter")


def test_html_stays_text_and_visitors_are_kept_apart(site):
    site.texts = [HTML.replace("<|im_end|>", "<script>document.title=2</script>")]
    with visit(site) as page, visit(site) as other:
        say(page, "chat", HTML)
        expect(page.locator("#chat-log").get_by_test_id("bot")).to_have_text(site.texts[0])
        expect(page.locator("#chat-log").get_by_test_id("user")).to_have_text(HTML)
        assert page.locator("#chat-log .message").locator("img, b, strong, script, .katex").count() == 0
        assert page.title() == "InkGPT"

        site.texts = ["Fine."]
        say(other, "chat", "Someone else")
        expect(other.locator("#chat-log .message-row")).to_have_text(["Someone else", "Fine."])
        assert "bold" not in site.prompts[-1]

        say(page, "chat", "Some poison?")
        expect(page.locator("#chat-log").get_by_test_id("bot").nth(1)).not_to_be_empty()
        expect(page.locator("#chat-box .submit-button")).to_be_visible()
        say(page, "chat", "Again")
        expect(page.locator("#chat-log").get_by_test_id("bot").nth(2)).to_have_text("Fine.")
        assert [word in site.prompts[-1] for word in ("bold", "poison", "Someone")] == [True, False, False]

        other.locator("#chat-log").get_by_label("Clear").click()
        expect(other.locator("#chat-log .message-row")).to_have_count(0)
        other.wait_for_timeout(300)  # the page clears itself before the server hears of it
        say(other, "chat", "Afresh")
        expect(other.locator("#chat-log .message-row")).to_have_text(["Afresh", "Fine."])

        expect(page.locator("#chat-box .submit-button")).to_be_visible()
        say(page, "chat", "墨" * 400)
        expect(page.get_by_text("the limit is 1,023")).to_be_visible()
        expect(page.locator("#chat-box textarea")).to_have_value("墨" * 400)


def test_compare_vote_and_train_on_the_votes(site, tmp_path, monkeypatch):
    site.texts, rounds = ["good 好", "no <b>"], 4
    with visit(site) as page:
        page.get_by_role("tab", name="Compare").click()
        status = page.locator("#compare-status")
        for number in range(rounds):
            say(page, "compare", f"Question {number}")
            expect(status).to_have_text("Which reply is better?")
            expect(page.locator("#compare-a").get_by_test_id("bot")).to_have_count(number + 1)
            better = "a" if "good" in page.locator("#compare-a").get_by_test_id("bot").last.inner_text() else "b"
            if number == 0:
                with monkeypatch.context() as patch:
                    patch.setattr(VoteFile, "saved", lambda _: (tmp_path / "gone").read_bytes())
                    page.locator(f"#vote-{better}").click()
                    expect(page.get_by_text("The vote was not saved")).to_be_visible()
            page.locator(f"#vote-{better}").dblclick()
            expect(status).to_contain_text("Your vote is saved")
        assert str(site.second) not in page.content() + page.request.get(f"{site.url}/config").text()
        site.texts = ["good", "poison"]
        say(page, "compare", "One is refused")
        expect(status).to_contain_text("nothing to vote on")
        expect(page.locator("#vote-a")).to_be_disabled()

    votes = [json.loads(line) for line in site.votes.read_text(encoding="utf-8").splitlines()]
    assert [(vote["chosen_model"], vote["rejected_model"]) for vote in votes] == [
        (str(site.first), str(site.second))
    ] * 4
    last = load_records(str(site.votes), "preference")[-1]
    assert [turn["content"] for turn in last["prompt"][-3:]] == ["Question 2", "good 好", "Question 3"]
    assert (last["chosen"][0]["content"], last["rejected"][0]["content"]) == ("good 好", "no <b>")
    trained = run_recipe("reward", site.first, site.votes, tmp_path / "reward", learning_rate=1e-2, num_train_epochs=8)
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(trained), chat_model()[1]
    chosen, rejected = (
        model(**tokenizer.apply_chat_template(last["prompt"] + last[side], return_tensors="pt")).logits.item()
        for side in ("chosen", "rejected")
    )
    assert chosen > rejected + 1


@pytest.mark.parametrize("way", ["stop", "leave"])
def test_stopping_or_leaving_ends_the_reply(site, monkeypatch, way):
    site.texts, responder, pick = ["a b " * 400], site.responders[0], sampling.pick
    monkeypatch.setattr(responder, "checks", Checks())
    monkeypatch.setattr(sampling, "pick", lambda *arguments: time.sleep(0.1) or pick(*arguments))
    with visit(site) as page:
        say(page, "chat", "Go on")
        expect(page.locator("#chat-log").get_by_test_id("bot")).to_contain_text("a b")
        ((reply,),) = (job.replies for job in responder.scheduler.jobs)
        if way == "stop":
            page.locator("#chat-box .stop-button").click()
            wait_for(lambda: reply.done)
            expect(page.locator("#chat-box .submit-button")).to_be_visible()
    wait_for(lambda: reply.done)
    assert len(reply.tokens) < reply.limit
