#!/usr/bin/env python3
"""Gives what the program reads and writes, other than weights, to the tools whose formats those are.

    check_readers.py tensorboard RUN          TensorBoard's reader must find the numbers of metrics.jsonl
    check_readers.py tokenizer FOLDER         AutoTokenizer must give the ids of the saved tokenizer.json
    check_readers.py templates MODEL          with each template of TRL's, every answer must follow transformers' prompt
    check_readers.py prompts FOLDER           llama.cpp and Ollama must ask the model's GGUF export as transformers asks it
    check_readers.py answers GGUF RECORDS     counts llama.cpp's answers to each `prompt` that are JSON, and stop. Flags
                                              for llama.cpp may follow, such as --lora FILE

It needs tensorboard, transformers and trl, and on the PATH msamp, llama-server and ollama.
"""

import contextlib
import json
import math
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tokenizers
import transformers

Message = dict[str, Any]

QUESTION, REPLY = {"role": "user", "content": "When is high tide?"}, {"role": "assistant", "content": "At six."}
SYSTEM, THANKS = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "And tomorrow?"}
ASKED = [[QUESTION], [SYSTEM, QUESTION], [QUESTION, REPLY, THANKS], [SYSTEM, QUESTION, REPLY, THANKS]]
TEMPLATE_TOKEN = r"<[|｜][^<>\s]+[|｜]>|<\w+_of_\w+>|<\|\w+>|<\w+\|>"
TOOL = {"type": "function", "function": {"name": "tide", "description": "Tides", "parameters": {"type": "object", "properties": {}}}}


def report(label: str, passed: bool) -> bool:
    print(f"{'ok' if passed else 'DIFFERS'}: {label}", flush=True)
    return passed


def check_tensorboard(run: Path) -> bool:
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(run), size_guidance={"scalars": 0}).Reload()
    steps = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    results = []
    for tag, key in [("train/loss", "loss"), ("train/grad_norm", "grad_norm"), ("train/learning_rate", "lr"), ("eval/loss", "held_out_loss")]:
        found = {event.step: event.value for event in events.Scalars(tag)}
        expected = {step["step"]: step[key] for step in steps if step.get(key) is not None}
        agrees = all(math.isclose(found.get(step, math.nan), value, rel_tol=1e-6) for step, value in expected.items())
        results.append(report(f"{tag}, {len(expected)} steps", agrees))
    return all(results)


def check_tokenizer(folder: Path) -> bool:
    theirs, ours = transformers.AutoTokenizer.from_pretrained(folder), tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = ["a:\n    1. one\n    2. two", f"a{theirs.eos_token}a  12345 café 🦀"]
    results = [report(repr(text), theirs(text).input_ids == ours.encode(text).ids) for text in texts]
    return all(results)


def records() -> Iterator[tuple[str, Message]]:
    yield "two turns", {"messages": [*ASKED[2], REPLY]}
    yield "a system message", {"messages": [*ASKED[3], REPLY]}
    yield "no thinking", {"messages": [*ASKED[2], REPLY], "chat_template_kwargs": {"enable_thinking": False}}
    day = {"day": "Whitsun"}
    for label, arguments, result in [("a tool", day, "dusk"), ("arguments as text", json.dumps(day), "dusk"), ("a result as JSON", day, {"at": "dusk"})]:
        call = {"role": "assistant", "content": "", "tool_calls": [{"id": "abcdefghi", "type": "function", "function": {"name": "tide", "arguments": arguments}}]}
        answer = {"role": "tool", "name": "tide", "tool_call_id": "abcdefghi", "content": result}
        yield label, {"messages": [QUESTION, call, answer, REPLY], "tools": [TOOL]}


def is_intact(text: str) -> bool:
    """Whether a tool's call and result are there, neither quoted twice nor as Python prints them. msamp mends the others."""
    return "Whitsun" in text and "dusk" in text and '\\"day' not in text and "{'at'" not in text


def texts_before_answers(preview: str) -> list[str]:
    examples = [re.split("[⟦⟧]", example) for example in re.split(r"\n--- example .*\n", preview)[1:]]
    return ["".join(parts[:at]) for parts in examples for at in range(1, len(parts), 2)]


def check_templates(model: str, work: Path) -> bool:
    import trl

    tokenizer, file, results = transformers.AutoTokenizer.from_pretrained(model), work / "chats.jsonl", []
    for template in sorted((Path(trl.__file__).parent / "chat_templates").glob("*.jinja")):
        for label, record in records():
            messages, options = record["messages"], {"tools": record.get("tools"), **record.get("chat_template_kwargs", {})}
            options |= {"chat_template": template.read_text(), "tokenize": False}
            try:
                tokenizer.apply_chat_template(messages, **options)
                answers = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
                prompts = [tokenizer.apply_chat_template(messages[:at], add_generation_prompt=True, **options) for at in answers]
            except Exception:  # noqa: BLE001, S112 - A template may raise anything, and then there is nothing to compare.
                continue
            if "tools" in record and not is_intact(prompts[-1]):
                continue
            file.write_text(json.dumps(record))
            flags = ["--model", model, "--data", str(file), "--eval-data", str(file), "--chat-template", str(template), "--preview", "9"]
            flags += [f"--add-tokens={token}" for token in set(re.findall(TEMPLATE_TOKEN, template.read_text()))]
            done = subprocess.run(["msamp", "finetune", *flags], capture_output=True, text=True, check=False)
            if done.returncode != 0:
                print(f"refused: {template.stem}, {label}: {done.stderr.strip().splitlines()[-1]}", flush=True)
                continue
            before = texts_before_answers(done.stdout)
            results.append(report(f"{template.stem}, {label}", all(any(text.startswith(prompt) for text in before) for prompt in prompts)))
    return bool(results) and all(results)


def post(url: str, body: Message) -> Any:
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.load(response)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


@contextlib.contextmanager
def serving(words: list[str], probe: str, environment: dict[str, str] | None = None) -> Iterator[None]:
    server = subprocess.Popen(words, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        while server.poll() is None:
            with contextlib.suppress(OSError), urllib.request.build_opener(urllib.request.ProxyHandler({})).open(probe):
                break
            time.sleep(0.2)
        else:
            sys.exit(f"{words[0]} did not start")
        yield
    finally:
        server.terminate()
        server.wait()


@contextlib.contextmanager
def llama_cpp(gguf: Path, *flags: str) -> Iterator[str]:
    port = free_port()
    with serving(["llama-server", "-m", str(gguf), *flags, "--port", str(port), "-c", "2048"], f"http://127.0.0.1:{port}/health"):
        yield f"http://127.0.0.1:{port}"


def check_prompts(folder: Path, work: Path) -> bool:
    gguf, tokenizer, results = work / "model.gguf", transformers.AutoTokenizer.from_pretrained(folder), []
    subprocess.run(["msamp", "export", str(folder), "--format", "gguf", "--output", str(gguf)], check=True, capture_output=True)
    expected = [tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"] for chat in ASKED]
    with llama_cpp(gguf) as url:
        for chat, ids in zip(ASKED, expected, strict=True):
            text = post(f"{url}/apply-template", {"messages": chat})["prompt"]
            results.append(report(f"llama.cpp, {text!r}", post(f"{url}/tokenize", {"content": text, "add_special": True})["tokens"] == ids))
    host = f"127.0.0.1:{free_port()}"
    environment = {**os.environ, "OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1", "HOME": str(work)}
    with serving(["ollama", "serve"], f"http://{host}", environment):
        subprocess.run(["ollama", "create", "own", "-f", str(gguf.with_suffix(".Modelfile"))], env=environment, check=True, capture_output=True)
        for chat, ids in zip(ASKED, expected, strict=True):
            request = {"model": "own", "messages": chat, "stream": False, "options": {"num_predict": 1}}
            text = post(f"http://{host}/api/chat", {**request, "_debug_render_only": True})["_debug_info"]["rendered_template"]
            count = post(f"http://{host}/api/chat", request)["prompt_eval_count"]
            results.append(report(f"Ollama, {text!r}", tokenizer(text).input_ids == ids and count == len(ids)))
    return all(results)


def check_answers(gguf: Path, file: Path, flags: list[str]) -> bool:
    """With llama.cpp's own sampling, as a user would ask."""
    asked, valid, exact = [json.loads(line) for line in file.read_text().splitlines()], 0, 0
    with llama_cpp(gguf, *flags) as url:
        for seed, record in enumerate(asked):
            request = {"messages": [{"role": "user", "content": record["prompt"]}], "max_tokens": 256, "seed": seed}
            [choice] = post(f"{url}/v1/chat/completions", request)["choices"]
            with contextlib.suppress(json.JSONDecodeError):
                answer = json.loads(choice["message"]["content"])
                valid += choice["finish_reason"] == "stop"
                exact += answer == json.loads(record["completion"])
    print(f"of {len(asked)} answers, {valid} are JSON and stop by themselves, and {exact} are the expected ones")
    return 30 * valid >= 29 * len(asked)


def main() -> None:
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as work:
        match sys.argv[1:]:
            case ["tensorboard", run]:
                passed = check_tensorboard(Path(run))
            case ["tokenizer", folder]:
                passed = check_tokenizer(Path(folder))
            case ["templates", model]:
                passed = check_templates(model, Path(work))
            case ["prompts", folder]:
                passed = check_prompts(Path(folder), Path(work))
            case ["answers", gguf, file, *flags]:
                passed = check_answers(Path(gguf), Path(file), flags)
            case _:
                sys.exit(__doc__)
    sys.exit(0 if passed else "a reader disagrees")


if __name__ == "__main__":
    main()
