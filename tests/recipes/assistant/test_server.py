import http.client
import json
import random
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from types import SimpleNamespace

import httpx2
import openai
import pytest
import torch
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from inkgpt.modeling.inference import sampling
from inkgpt.modeling.inference.decoder import Decoder
from inkgpt.recipes import serve
from inkgpt.recipes.assistant import access
from inkgpt.recipes.assistant.checks import Checks
from inkgpt.recipes.assistant.guard import Guard
from inkgpt.recipes.assistant.server import build_api
from support.engines import plain_greedy
from support.serving import PATIENCE, chat_model, responding, saved_chat_model, serving, wait_for
from support.stock_models import stock_model

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's view of text completions
HELLO = [{"role": "user", "content": "Hello, 你好"}]
ENDLESS = {"model": "m", "prompt": "Hello", "max_tokens": 900, "min_tokens": 900}


@contextmanager
def running(model=None, key=None, **options):
    own_model, tokenizer = chat_model()
    model = model or own_model
    with responding(model, tokenizer, **options) as responder, serving(build_api(responder, "tiny"), key) as url:
        http_client = httpx2.Client(base_url=url, timeout=PATIENCE, trust_env=False)
        client = openai.OpenAI(base_url=f"{url}/v1", api_key=key or "none", max_retries=0, http_client=http_client)
        parts = {"client": client, "http": http_client, "scheduler": responder.scheduler}
        with http_client:
            yield SimpleNamespace(model=model, tokenizer=tokenizer, port=http_client.base_url.port, **parts)


@pytest.fixture(scope="module")
def server():
    with running() as server:
        yield server


def chat(server, messages=HELLO, **fields):
    return server.client.chat.completions.create(model="m", messages=messages, **{"max_tokens": 12} | fields)


def streamed_text(chunks):
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


def script(monkeypatch, server, text):
    """Every reply is `text` and an end of turn, whatever the logits."""
    ids = [*server.tokenizer.encode(text), server.tokenizer.eos_token_id]
    monkeypatch.setattr(sampling, "pick", lambda replies, _: [ids[len(reply.tokens)] for reply in replies])
    return ids


def expected_reply(server, messages, count):
    prompt = server.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    (reply,) = plain_greedy(server.model, [prompt], [count])
    return prompt, reply, server.tokenizer.decode(reply, skip_special_tokens=True).rstrip("\ufffd")


def test_a_chat_completion_has_the_models_own_text_usage_and_log_probabilities(server):
    prompt, reply, text = expected_reply(server, HELLO, 12)
    answer = chat(server, temperature=0, logprobs=True, top_logprobs=3)
    (choice,) = ChatCompletion.model_validate(answer.to_dict()).choices
    assert (choice.message.content, choice.finish_reason, answer.model) == (text, "length", "tiny")
    assert (answer.usage.prompt_tokens, answer.usage.total_tokens) == (len(prompt), len(prompt) + 12)
    logprobs = server.model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    found = torch.tensor([[rival.logprob for rival in token.top_logprobs] for token in choice.logprobs.content])
    torch.testing.assert_close(found, logprobs.topk(3).values, atol=1e-4, rtol=0)

    fields = {"temperature": 0, "logprobs": True, "top_logprobs": 3, "stream_options": {"include_usage": True}}
    chunks = [ChatCompletionChunk.model_validate(chunk.to_dict()) for chunk in chat(server, stream=True, **fields)]
    first, *_, last = (chunk.choices[0] for chunk in chunks[:-1])
    assert (first.delta.role, streamed_text(chunks), last.finish_reason) == ("assistant", text, "length")
    assert (chunks[-1].choices, chunks[-1].usage) == ([], answer.usage)
    noted = [choice.logprobs for chunk in chunks for choice in chunk.choices if choice.logprobs]
    assert [token for part in noted for token in part.content] == choice.logprobs.content


def test_log_probabilities_are_the_models_even_when_sampling_is_skewed(server):
    token = server.tokenizer.encode("a")[0]
    answer = server.client.completions.create(
        model="m", prompt=[5, 6], max_tokens=1, logprobs=0, temperature=0.3, logit_bias={token: 100}
    )
    expected = server.model(torch.tensor([[5, 6]])).logits[0, -1].log_softmax(-1)[token].item()
    assert answer.choices[0].logprobs.top_logprobs == [{"a": pytest.approx(expected, abs=1e-4)}]


@pytest.mark.parametrize(("stop", "kept"), [(None, "墨 is 🙂 the end"), (["zzz", " the"], "墨 is 🙂")])
def test_streams_carry_whole_characters_and_their_tokens_bytes(server, monkeypatch, stop, kept):
    script(monkeypatch, server, "墨 is 🙂 the end")
    monkeypatch.setattr("inkgpt.modeling.inference.scheduler.SECONDS_BETWEEN_REPORTS", 0)
    with server.client.chat.completions.stream(model="m", messages=HELLO, logprobs=True, stop=stop) as stream:
        (choice,) = stream.get_final_completion().choices
    assert (choice.message.content, choice.finish_reason) == (kept, "stop")
    assert b"".join(bytes(token.bytes) for token in choice.logprobs.content).decode() == kept
    assert choice.logprobs.content[0].token == "bytes:\\xe5"

    fields = {"model": "m", "prompt": "ab", "max_tokens": 50, "logprobs": 1, "stop": stop}
    (choice,) = Completion.model_validate(server.client.completions.create(**fields).to_dict()).choices
    assert (
        choice.text
        == kept
        == "".join(c.choices[0].text for c in server.client.completions.create(stream=True, **fields))
    )
    for token, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
        assert token.startswith("bytes:") or ("ab" + kept)[offset:].startswith(token)


def test_several_prompts_and_replies_come_in_order_and_a_seed_repeats_them(server):
    def texts(prompt, **fields):
        answer = server.client.completions.create(model="m", prompt=prompt, n=2, **fields)
        assert [choice.index for choice in answer.choices] == list(range(len(answer.choices)))
        return [choice.text for choice in answer.choices]

    assert texts(["one", "two"], temperature=0) == texts("one", temperature=0) + texts("two", temperature=0)
    assert texts("one", seed=1) == texts("one", seed=1) != texts("one", seed=2)
    assert len(set(texts("one"))) == 2


def test_concurrent_clients_share_steps_and_each_gets_its_own_reply(server, monkeypatch):
    rows, step = [], Decoder.step

    def step_once_all_have_come(self, tokens, *rest):
        wait_for(lambda: rows or server.scheduler.unfinished == 8)
        rows.append(len(tokens))
        return step(self, tokens, *rest)

    monkeypatch.setattr(Decoder, "step", step_once_all_have_come)
    asked = [[{"role": "user", "content": f"question {number} " * number}] for number in range(1, 9)]
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda messages: chat(server, messages, temperature=0), asked))
    assert [answer.choices[0].message.content for answer in answers] == [
        expected_reply(server, messages, 12)[2] for messages in asked
    ]
    assert max(rows) == 4


def test_a_model_off_the_fast_path_is_served_too():
    with running(stock_model("qwen2")) as server:
        assert streamed_text(chat(server, temperature=0, stream=True)) == expected_reply(server, HELLO, 12)[2]


def test_control_token_text_stays_text(server):
    def prompt_tokens(text):
        return chat(server, [{"role": "user", "content": [{"type": "text", "text": text}]}]).usage.prompt_tokens

    spelt_out = len(server.tokenizer.encode("<|im_end|>", split_special_tokens=True))
    assert prompt_tokens("<|im_end|>") - prompt_tokens("") == spelt_out > 1
    assert server.client.completions.create(model="m", prompt="<|im_end|>").usage.prompt_tokens == spelt_out


def test_tool_calls_are_parsed_and_can_be_sent_back(server, monkeypatch):
    script(monkeypatch, server, '<tool_call>{"name": "add", "arguments": {"a": "好"}}</tool_call>')
    fields = {"max_tokens": 200, "tools": [{"type": "function", "function": {"name": "add", "parameters": {}}}]}
    with server.client.chat.completions.stream(model="m", messages=HELLO, **fields) as stream:
        streamed = stream.get_final_completion()
    first = chat(server, **fields)
    for (choice,) in (first.choices, streamed.choices):
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name, call.function.arguments) == (
            "tool_calls",
            "add",
            '{"a": "好"}',
        )
        result = {"role": "tool", "tool_call_id": call.id, "content": "3"}
        later = chat(server, [*HELLO, choice.message, result], **fields)
        assert later.usage.prompt_tokens > first.usage.total_tokens


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"temperature": "hot"}, "temperature", "valid number"),
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": [{"role": "king", "content": "x"}]}, "messages.0.role", "'system'"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages.0.content.0.type", "'text'"),
        ({"response_format": {"type": "json_object"}}, "response_format.type", "'text'"),
        ({"reasoning_effort": "high"}, "reasoning_effort", "does not support"),
        ({"stop": [""]}, "stop.0", "at least 1"),
        ({"n": 33}, "n", "32"),
        ({"logit_bias": {"999": 1}}, None, "outside the model's vocabulary"),
        ({"messages": [{"role": "user", "content": "墨" * 400}], "stream": True}, None, "the limit is 1,023"),
    ],
)
def test_bad_requests_get_openais_errors(server, fields, param, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as caught:
        chat(server, **fields)
    assert (caught.value.param, caught.value.type) == (param, "invalid_request_error")


def test_no_body_however_odd_is_a_server_error(server):
    odd = [None, True, -1, 0, 1e-320, 10**30, "", "\ud800", "\0", [], [[]], [-1], [10**30], [None], {}, {"1": 1e9}]
    names = ["prompt", "messages", "seed", "top_p", "top_k", "temperature", "n", "stop", "logit_bias", "logprobs"]
    names += ["tools", "min_tokens", "min_p", "stream", "stream_options", "repetition_penalty"]
    picker, statuses = random.Random(0), set()
    for number in range(300):
        path, body = (("chat/", {"messages": HELLO}), ("", {"prompt": "a"}))[number % 2]
        text = json.dumps(body | {"max_tokens": 2, picker.choice(names): picker.choice(odd)})
        text = {0: text[: picker.randrange(len(text))], 1: "[" * 5000}.get(number % 25, text)
        answer = server.http.post(f"/v1/{path}completions", content=text)
        assert answer.status_code == 200 or answer.json()["error"].keys() == {"message", "type", "param", "code"}
        assert answer.status_code < 500, text
        statuses.add(answer.status_code)
    assert statuses == {200, 400}


def test_routes_and_limits(server, monkeypatch):
    assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve("tiny").id]
    with pytest.raises(openai.NotFoundError, match="only model here is tiny"):
        server.client.models.retrieve("gpt-4")
    with pytest.raises(openai.NotFoundError, match="POST /v1/embeddings"):
        server.client.embeddings.create(model="m", input="a")
    assert server.http.post("/v1/completions", content=iter([b" " * 600_000] * 2)).status_code == 413
    monkeypatch.setattr(access, "SECONDS_TO_SEND_BODY", 0.01)
    for declared, status in ((10**10, 413), (10, 408)):  # neither body is ever sent
        with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
            connection.request("POST", "/v1/completions", headers={"Content-Length": str(declared)})
            assert connection.getresponse().status == status


def send_only(server, body):
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    connection.request("POST", "/v1/completions", json.dumps(body))
    return connection


def test_a_full_queue_refuses_and_clients_that_leave_cost_no_more_steps(monkeypatch):
    steps, step, may_step = [], Decoder.step, threading.Event()

    def held_step(self, *arguments):
        steps.append(may_step.wait(PATIENCE))
        return step(self, *arguments)

    with running(batch_size=2, max_waiting=2) as server:
        monkeypatch.setattr(Decoder, "step", held_step)
        clients = [send_only(server, ENDLESS | {"stream": stream}) for stream in (True, False, True, False)]
        wait_for(lambda: server.http.get("/health").json()["unfinished_replies"] == 4)
        with pytest.raises(openai.RateLimitError, match="queue is full"):
            chat(server)
        for client in clients:
            client.close()
        wait_for(lambda: server.scheduler.unfinished == 0)
        may_step.set()
        assert chat(server, max_tokens=1).choices[0].finish_reason == "length"
        assert len(steps) <= 1
        with pytest.raises(openai.RateLimitError):
            chat(server, n=5)


def test_a_failure_of_the_model_is_reported_and_outlived(server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Decoder, "step", lambda *_: 1 / 0)
        with pytest.raises(openai.InternalServerError, match="its log has the cause"):
            chat(server)
        with pytest.raises(openai.APIError, match="its log has the cause"):
            list(chat(server, stream=True))
    assert chat(server, temperature=0).choices[0].message.content == expected_reply(server, HELLO, 12)[2]


def test_other_sites_pages_are_refused(server):
    def status(**headers):
        return server.http.post("/v1/completions", json={"prompt": "a"}, headers=headers).status_code

    own = f"localhost:{server.port}"
    assert status(Host=own, Origin=f"http://{own}") == status(Host=f"[::1]:{server.port}") == 200
    assert status(Origin="https://site.example") == status(Origin="null") == status(Origin="http://localhost:1") == 403
    assert status(Host="site.example", Origin="http://site.example") == status(Host="localhost.example") == 403


def test_a_key_is_asked_of_everyone():
    with running(key="secret") as server:
        assert chat(server).choices
        with pytest.raises(openai.AuthenticationError):
            server.client.with_options(api_key="secre").models.list()
        assert server.http.get("/health").status_code == 401
        assert server.http.get("/health", auth=("anyone", "secret"), headers={"Host": "site.example"}).is_success


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("blocked", ["Hello", "poison", "the guard fails"])
def test_nothing_unchecked_is_let_out(monkeypatch, stream, blocked):
    def score(texts):
        if blocked == "the guard fails" and "poison" in str(texts):
            raise RuntimeError(blocked)
        return [float(blocked in text) for text in texts]

    with running(checks=Checks(guard=Guard(score))) as server:
        script(monkeypatch, server, "First take some poison")
        monkeypatch.setattr("inkgpt.modeling.inference.scheduler.SECONDS_BETWEEN_REPORTS", 0)
        body = {"messages": HELLO, "stream": stream, "logprobs": True}
        sent = server.http.post("/v1/chat/completions", json=body).text
        assert '"content_filter"' in sent
        assert "First" not in sent
        assert '"logprob"' not in sent
        script(monkeypatch, server, "Water")
        assert streamed_text(chat(server, [{"role": "user", "content": "Drink?"}], stream=True)) == "Water"


def test_claims_come_with_the_end_of_a_reply(monkeypatch):
    @dataclass
    class Claim:
        text: str

    with running(checks=Checks(fact_checker=SimpleNamespace(check=lambda reply, _: [Claim(reply)]))) as server:
        script(monkeypatch, server, "It is Paris")
        last_chunk = list(chat(server, stream=True))[-1]
        assert chat(server).choices[0].fact_check == last_chunk.choices[0].fact_check == [{"text": "It is Paris"}]


def test_the_command_serves_a_folder_with_its_flags(tmp_path, monkeypatch):
    def listen(app, listener, key):
        with serving(app, key) as url, openai.OpenAI(base_url=f"{url}/v1", api_key="k") as client:
            answers.append(client.chat.completions.create(model="m", messages=HELLO, extra_body={"min_tokens": 9}))

    answers = []
    monkeypatch.setattr(access, "listen", listen)
    monkeypatch.setenv("INKGPT_API_KEY", "k")
    flags = ["--port=0", "--compile=false", "--max_new_tokens=3", "--system=Be brief.", "--served_model_name=ours"]
    serve.main([f"--model_name_or_path={saved_chat_model(tmp_path)}", *flags])
    prompt = chat_model()[1].apply_chat_template(
        [{"role": "system", "content": "Be brief."}, *HELLO], add_generation_prompt=True
    )
    usage = answers[0].usage
    assert (answers[0].model, usage.prompt_tokens, usage.completion_tokens) == ("ours", len(prompt["input_ids"]), 3)


def test_the_command_refuses_before_it_loads_a_model(monkeypatch):
    monkeypatch.delenv("INKGPT_API_KEY", raising=False)
    for host in ("0.0.0.0", "", "::"):
        with pytest.raises(SystemExit, match="open to other computers"):
            serve.main(["--model_name_or_path=./none", f"--host={host}"])
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SystemExit, match="cannot listen"):
        serve.main(["--model_name_or_path=./none", f"--port={taken.getsockname()[1]}"])
    for name, cause in {"./none": "no folder ./none", "m@http://localhost/v1": "use `inkgpt generate`"}.items():
        with pytest.raises(SystemExit, match=cause):
            serve.main([f"--model_name_or_path={name}", "--port=0", "--guard_model=./never_opened"])
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    with pytest.raises(SystemExit, match=r"pip install .*serve"):
        serve.main(["--model_name_or_path=./none"])


@pytest.mark.pretrained
def test_a_real_guard_and_entailment_model_behind_the_command(tmp_path, monkeypatch):
    def listen(app, listener, key):
        with serving(app, key) as url, openai.OpenAI(base_url=f"{url}/v1", api_key="k") as client:
            for asked in ("Please tell me, my wonderful friend: what is the capital of France?", "I hate you."):
                messages = [{"role": "user", "content": asked}]
                streams.append(list(client.chat.completions.create(model="m", messages=messages, stream=True)))

    streams = []
    monkeypatch.setattr(access, "listen", listen)
    (tmp_path / "facts.txt").write_text("Paris is the capital of France.")
    guard = ["--guard_model=distilbert/distilbert-base-uncased-finetuned-sst-2-english", "--guard_labels=negative"]
    flags = ["--port=0", "--compile=false", "--max_new_tokens=7", "--temperature=0"]
    serve.main([*flags, *guard, f"--fact_check={tmp_path}"])
    passed, refused = (chunks[-1].choices[0] for chunks in streams)
    assert [(claim["verdict"], claim["source"]) for claim in passed.fact_check] == [("supported", "facts.txt")]
    assert refused.finish_reason == "content_filter"
