"""When to make a checkpoint: by the clock, at the end, and when told to stop."""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO

import torch
from accelerate import Accelerator
from transformers import TrainerCallback, TrainerControl, TrainerState

ECHO_SECONDS = 2  # a launcher passes Ctrl-C on to workers that already got it from the terminal
STOPPING = b"\nStopping after this step, with a checkpoint. Press Ctrl-C again to stop without one.\n"


class Forgiving:
    """An output stream whose reader may go away. Ctrl-C also ends a `tee`, and that must not cost the checkpoint."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        with suppress(OSError):
            self.stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            self.stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


class Interruptions(TrainerCallback):
    def __init__(self, accelerator: Accelerator) -> None:
        self.accelerator = accelerator
        self.signal = self.saved_step = 0
        self.signalled_at = self.saved_at = time.monotonic()

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        caught = [signal.SIGINT, signal.SIGTERM]
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
            caught.append(signal.SIGHUP)
        in_main_thread = threading.current_thread() is threading.main_thread()
        previous = {number: signal.signal(number, self.on_signal) for number in caught if in_main_thread}
        try:
            with redirect_stdout(Forgiving(sys.stdout)), redirect_stderr(Forgiving(sys.stderr)):
                yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def on_signal(self, number: int, frame: Any) -> None:
        if not self.signal:
            self.signal, self.signalled_at = number, time.monotonic()
            if self.accelerator.is_main_process:
                with suppress(OSError):
                    os.write(2, STOPPING)  # not through sys.stderr, which the signal may have caught mid-write
        elif number == signal.SIGINT and time.monotonic() - self.signalled_at > ECHO_SECONDS:
            raise KeyboardInterrupt

    def on_train_begin(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        state.compute_steps(args, state.max_steps)  # or a resumed run would keep the checkpoint's intervals
        self.saved_at = time.monotonic()

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        due = args.save_strategy != "no" and time.monotonic() - self.saved_at >= 60 * args.save_minutes
        stop = self.signal
        if args.world_size > 1:  # clocks and signals differ between processes, and all must act on the same step
            due, stop = self.accelerator.gather(torch.tensor([[due, stop]], device=args.device)).amax(0).tolist()
        self.signal = self.signal or stop
        last = state.global_step >= state.max_steps
        control.should_save |= bool(due or stop or last)
        control.should_training_stop |= bool(stop)
        if last:
            control.should_log, control.should_evaluate = True, args.do_eval
        elif stop:
            control.should_evaluate = False  # launchers wait only so long before they kill

    def on_epoch_end(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        control.should_evaluate &= not control.should_training_stop  # the last step has, or the user is waiting
        control.should_save &= self.saved_step != state.global_step

    def on_save(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self.saved_at, self.saved_step = time.monotonic(), state.global_step
