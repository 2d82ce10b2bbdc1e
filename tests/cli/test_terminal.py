"""A chat at a terminal, typed through a pty."""

import json
import os
import select
import signal
import subprocess
import sys

import pytest
from chats import ASKING, MODEL, TELLING, answer_from_memory

from torch_tiers.cli.terminal import deferred_interrupt

pty = pytest.importorskip("pty")

CHAT = ["run", MODEL, "--format", "int8"]


class Chat:
    def __init__(self, *flags, stdout=None):
        self._keys, screen = pty.openpty()
        self.process = subprocess.Popen(
            [sys.executable, "-m", "torch_tiers", *CHAT, *flags],
            stdin=screen,
            stdout=stdout or screen,
            stderr=screen,
            env={**os.environ, "TERM": "xterm", "HF_HUB_DISABLE_PROGRESS_BARS": "1"},
        )
        os.close(screen)

    def type(self, keys):
        os.write(self._keys, keys.encode())

    def read_to(self, mark):
        shown = b""
        while not shown.endswith(mark.encode()):
            assert select.select([self._keys], [], [], 300)[0], shown
            shown += os.read(self._keys, 1)
        return shown.decode()

    def __enter__(self):
        self.read_to("> ")
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._keys)


@pytest.mark.slow
def test_a_message_that_is_too_long_costs_neither_the_chat_nor_its_memory():
    with Chat("--context", "400", "--max-new-tokens", "16") as chat:
        chat.type(f"{TELLING}\n")
        chat.read_to("> ")
        chat.type("word " * 400 + "\n")
        assert "shorten the prompt" in chat.read_to("> ")
        chat.type(f"{ASKING}\n")
        assert answer_from_memory() in chat.read_to("> ")


def test_ctrl_c_stops_an_answer_and_the_chat_goes_on():
    with Chat() as chat:
        chat.type("Write a long story.\n")
        chat.read_to("story.")
        chat.read_to(" ")
        chat.process.send_signal(signal.SIGINT)
        assert "(stopped)" in chat.read_to("> ")
        chat.type("\x04")
        assert chat.process.wait(60) == 0


@pytest.mark.slow
def test_the_up_arrow_brings_back_a_message():
    pytest.importorskip("readline")
    with Chat("--max-new-tokens", "1") as chat:
        chat.type("Good morning\n")
        chat.read_to("> ")
        chat.type("\x1b[A\n")
        assert "Good morning" in chat.read_to("> ")


@pytest.mark.slow
def test_redirected_answers_hold_no_prompt(tmp_path):
    path = tmp_path / "answers"
    with path.open("w") as file, Chat("--max-new-tokens", "2", "--json", stdout=file) as chat:
        chat.type("Hello\n\x04")
        assert chat.process.wait(300) == 0
    assert json.loads(path.read_text())["tokens"] == 2


def test_a_second_ctrl_c_does_not_wait():
    with deferred_interrupt() as pressed:
        signal.raise_signal(signal.SIGINT)
        assert pressed.is_set()
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
