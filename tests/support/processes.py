"""Real processes that start at once, forked from a server that has already imported the libraries."""

import faulthandler
import multiprocessing
import os
import runpy
import socket
import sys
from contextlib import contextmanager
from importlib.resources import files
from unittest import mock

import psutil
import torch
from accelerate.commands import launch

PATIENCE = 180  # seconds; only a hang takes this long
# One thread, so that sums are made in one order, and no GPU, so that two processes fit on any machine.
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
CONFIGS = files("inkgpt.recipes") / "configs" / "accelerate"
ENVIRONMENT["GLOO_SOCKET_IFNAME"] = socket.if_nameindex()[0][1]  # loopback
PRELOADED = ["pytest", "inkgpt.recipes.sft", "inkgpt.recipes.reward", "inkgpt.recipes.ppo"]


def enter(file, name, args, flags, environment, log):
    os.environ.update(ENVIRONMENT | environment)
    torch.set_num_threads(1)
    with log.open("ab") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    faulthandler.dump_traceback_later(PATIENCE, exit=True)
    runpy.run_path(file)[name](*args, **flags)  # pytest's test modules cannot be imported by name


def start(log, function, *args, environment=None, **flags):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    place = (function.__code__.co_filename, function.__name__)
    process = context.Process(target=enter, args=(*place, args, flags, environment or {}, log))
    process.start()
    return process


def exit_codes(*processes):
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def in_own_process(log, function, *args, **flags):
    return exit_codes(start(log, function, *args, **flags))[0]


def on_two_processes(log, function, *args):
    """With the variables that torchrun sets."""
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    ranks = [start(log, function, *args, environment=group | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
    assert exit_codes(*ranks) == [0, 0], log.read_text(encoding="utf-8")[-6000:]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def launch_variables(config=None, *flags):
    """What `accelerate launch` adds to the environment, by its own parser and code, with nothing started."""
    chosen = ["--config_file", str(CONFIGS / f"{config}.yaml")] if config else []
    given = {}
    with (
        mock.patch.object(launch, "_run_torchrun", lambda args: given.update(os.environ)),
        mock.patch.object(launch, "_run_subprocess", lambda command, variables, quiet: given.update(variables)),
        mock.patch("accelerate.utils.launch.is_port_in_use", return_value=False),
    ):
        launch.launch_command(launch.launch_command_parser().parse_args([*chosen, *flags, "script.py"]))
    return dict(given.items() - os.environ.items())


@contextmanager
def launched(log, module, *arguments):
    """`python -m module` as a terminal starts it, in a process group of its own."""
    with log.open("ab") as output:
        command = [sys.executable, "-m", module, *map(str, arguments)]
        process = psutil.Popen(
            command, env=os.environ | ENVIRONMENT, stdout=output, stderr=output, start_new_session=True
        )
    try:
        yield process
    finally:
        if process.poll() is None:
            for member in (*process.children(recursive=True), process):
                member.kill()
