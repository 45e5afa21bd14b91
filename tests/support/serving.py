"""Servers of our own on the loopback interface: InkGPT's in a thread, and other programs in a process."""

import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress

import httpx2
import torch

from inkgpt.modeling.inference import Engine
from inkgpt.modeling.inference.scheduler import Scheduler
from inkgpt.recipes.assistant.access import gated_server
from inkgpt.recipes.assistant.checks import Checks
from inkgpt.recipes.assistant.listening import ListeningArguments, url_of
from inkgpt.recipes.assistant.responder import DefaultSampling, Responder
from inkgpt.tokenizer import ensure_chat_template
from support.engines import random_model
from support.tokenizers import tiny_tokenizer

PATIENCE = 15  # seconds; only a hang takes this long


def chat_model(spare_rows=0, **overrides):
    """Random weights, and a tokenizer with InkGPT's template."""
    tokenizer = tiny_tokenizer()
    ensure_chat_template(tokenizer)
    return random_model(vocab_size=len(tokenizer) + spare_rows, **overrides), tokenizer


def saved_chat_model(folder, **overrides):
    for part in chat_model(**overrides):
        part.save_pretrained(folder)
    return folder


@contextmanager
def responding(model, tokenizer, checks=None, batch_size=4, max_waiting=16, system=None, **sampling):
    engine = Engine(model, tokenizer=tokenizer, dtype=torch.float32, compile=False, batch_size=batch_size)
    with Scheduler(lambda: engine, max_waiting) as scheduler:
        yield Responder(scheduler, DefaultSampling(**sampling), checks or Checks(), system)


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


@contextmanager
def serving(app, key=None):
    with ListeningArguments(port=0).bind() as listener:
        server = gated_server(app, key)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            wait_for(lambda: server.started)
            yield url_of(listener)
        finally:
            server.should_exit = True
            thread.join()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def program(command, port, ready_path, **options):
    """Gives a client of the program, once `ready_path` answers."""
    client = httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=PATIENCE, trust_env=False)

    def is_ready():
        assert process.poll() is None
        with suppress(httpx2.TransportError):
            return client.get(ready_path).is_success

    with subprocess.Popen(list(map(str, command)), **options) as process, client:
        try:
            wait_for(is_ready)
            yield client
        finally:
            process.terminate()
