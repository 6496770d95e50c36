#!/usr/bin/env python3
"""Writes tests/data/chats: what transformers renders under awkward templates, and a Parquet file from pyarrow."""

import json
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet
import transformers

DATA = Path(__file__).parent.parent / "tests/data"
Record = dict[str, Any]


def chat(*contents: str, first: str = "user", **more: Any) -> Record:
    roles = ["user", "assistant"] if first == "user" else ["assistant", "user"]
    return {"messages": [{"role": roles[index % 2], "content": text} for index, text in enumerate(contents)], **more}


def template(content: str = "{{ m.content }}", head: str = "", prompt: str = "", end: str = "") -> str:
    turns = "{% for m in messages %}<s>{{ m.role }}:" + content + "</s>{% endfor %}"
    return head + turns + "{% if add_generation_prompt %}<s>assistant:" + prompt + "{% else %}" + end + "{% endif %}"


BOTH = ["b</s>", "d</s>"]
ANSWER = "m.content.split('</think>')[-1]"
VALUES = [{"z": "é'🦀", "a": [1, 2.0, 1e-7, 1e16, 0.0001, True, None], "e": {}}]
CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "ring", "arguments": {"times": 2}}}]}
RESULT = {"role": "tool", "content": "ok"}
# Each has a name, a template, a record, and the parts that should be scored.
CASES: list[tuple[str, str, Record, list[str]]] = [
    ("opens a think block", template("{{ " + ANSWER + " }}", prompt="<think>"), chat("a", "b", "c", "d"), BOTH),
    ("keeps the think block that it opens", template(prompt="<think>"), chat("a", "<think>hm</think>b"), ["hm</think>b</s>"]),
    ("drops earlier think blocks", template("{{ m.content if loop.last else " + ANSWER + " }}"),
     chat("a", "b", "c", "<think>hm</think>d"), ["b</s>", "<think>hm</think>d</s>"]),
    ("gives the last answer an empty think block",
     template("{{ '<think></think>' if loop.last and m.role == 'assistant' }}{{ m.content }}"),
     chat("a", "b", "c", "d"), ["b</s>", "<think></think>d</s>"]),
    ("ends the chat with EOS", template(end="</s>"), chat("a", "b", "c", "d"), ["b</s>", "d</s></s>"]),
    ("moves a note to the last question",
     template("{{ 'Note. ' if m.role == 'user' and loop.revindex <= 2 }}{{ m.content }}"), chat("a", "b", "c", "d"), BOTH),
    ("closes the last turn in its own way",
     "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ '</s>' if loop.last and m.role == 'assistant' else '<s>' }}{% endfor %}"
     "{{ '[assistant]' if add_generation_prompt }}", chat("a", "b", "c", "d"), ["b<s>", "d</s>"]),
    ("needs a question", template(head="{{ raise_exception('no') if messages | length < 2 }}"), chat("b", "c", "d", first="assistant"), BOTH),
    ("lets only a call come before a result",
     template("{{ raise_exception('no') if m.role == 'tool' and not loop.previtem.tool_calls }}"
              "{{ 'Note. ' if m == (messages | selectattr('role', 'eq', 'user') | list)[-1] }}"
              "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}{% endfor %}"),
     {"messages": [*chat("a")["messages"], CALL, RESULT, *chat("b", "c", "d", first="assistant")["messages"]]}, ["ring</s>", *BOTH]),
    ("tests what values are", template(head="{% for x in [tools, 'a', {}, 1, missing] %}{{ x is iterable }}{{ x is sequence }}{% endfor %}"),
     chat("a", "b"), BOTH[:1]),
    ("opens with the assistant", template(head="{{ messages[0].role.upper() }}"), chat("b", "c", "d", first="assistant"), BOTH),
    ("has generation tags",
     template("{% if m.role == 'assistant' %}[{% generation %}{{ m.content }}{% endgeneration %}]{% else %}{{ m.content }}{% endif %}"),
     chat("a", "b", "c", "d"), ["b", "d"]),
    ("reads variables", template(head="{{ 'terse' if terse else 'wordy' }}"), chat("a", "b", chat_template_kwargs={"terse": True}), BOTH[:1]),
    ("writes JSON", template(head="{{ tools | tojson }}{{ tools | tojson(ensure_ascii=true, sort_keys=true, separators=(',', ':')) }}"
                                  "{{ tools | tojson(indent=2) }}"), chat("a", "b", tools=VALUES), BOTH[:1]),
    ("writes Python's values", template(head="{{ tools[0] }}{{ tools[0] | string }}{% for x in tools[0].a %} {{ x }}{% endfor %}"),
     chat("a", "b", tools=VALUES), BOTH[:1]),
    ("tool calls", template("{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}",
                            head="{{ tools | tojson }}"),
     {"tools": VALUES, "messages": [*chat("a")["messages"], CALL, RESULT, *chat("d", first="assistant")["messages"]]},
     ['ring{"times": 2}</s>', "d</s>"]),
]
ROWS = [
    chat("Is the café open?", "Until dusk.", id=1, tools=[{"name": "look", "parameters": {"far": 1.5}}]),
    chat("Ring.", "Done.", "Again.", "Done.", id=2, tools=[{"name": "ring", "parameters": {"loud": True}}]),
    chat("灯台?", "Lit.", id=3, tools=None),
]


def main() -> None:
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(DATA / "models/llama")
    cases = []
    for name, source, record, scored in CASES:
        text = tokenizer.apply_chat_template(record["messages"], tools=record.get("tools"), chat_template=source, tokenize=False,
                                             **record.get("chat_template_kwargs", {}))
        cases.append({"name": name, "template": source, "record": json.dumps(record), "text": text, "scored": scored})
    folder = DATA / "chats"
    folder.mkdir(exist_ok=True)
    (folder / "templates.json").write_text(json.dumps(cases, indent=1) + "\n")
    (folder / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    compression = {"id": "zstd", "messages.list.element.role": "gzip", "messages.list.element.content": "snappy"}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), folder / "chats.parquet", row_group_size=2,
                                compression=compression, store_schema=False)


if __name__ == "__main__":
    main()
