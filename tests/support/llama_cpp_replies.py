"""The replies in llama.cpp's tests of its own parsers, read from their C++ source."""

import codecs
import json
import re
from typing import NamedTuple

from support import peers

STRING = r'R"(?P<tag>\w*)\((?P<raw>.*?)\)(?P=tag)"|"(?P<plain>(?:[^"\\\n]|\\.)*)"'
LEXEME = re.compile(rf"{STRING}|//[^\n]*|/\*.*?\*/|'(?:[^'\\]|\\.)'", re.DOTALL)
# These ask for what qdiff does not offer, such as reasoning left in the content.
OTHER_MODES = r"is_partial\(true|FORMAT_NONE|\.messages\(|\.json_schema|continue_final|tool_choice"


class Case(NamedTuple):
    template: str
    thinking: bool
    tools: list
    text: str
    reasoning: str
    content: str
    calls: list


def cases():
    source = (peers.llama_cpp_source() / "tests/test-chat.cpp").read_text()
    strings = []

    def numbered(found):
        if found["raw"] is not None:
            strings.append(found["raw"])
        elif found["plain"] is not None:
            strings.append(codecs.escape_decode(found["plain"].encode())[0].decode(errors="ignore"))
        else:
            return ""
        return f"@{len(strings) - 1}"

    def texts(code):
        """The string literals in the code. Those that touch are one."""
        runs = re.findall(r"(?:@\d+\s*)+", code)
        return ["".join(strings[int(n)] for n in re.findall(r"\d+", run)) for run in runs]

    code = LEXEME.sub(numbered, source)
    tools = {n: texts(body) for n, body in re.findall(r"common_chat_tool (\w+)\s*{([^}]*)}", code)}
    messages = dict(re.findall(r"common_chat_msg (\w+)\s*=\s*simple_assist_msg\(([^)]*)\)", code))
    for block in code.split("peg_tester(")[1:]:
        template = "".join(texts(block[: block.index(")")])).removeprefix("models/templates/")
        for text, rest in re.findall(r"(?s)\.test\(([@\d\s]+)\)(.*?)\.run\(\)", block):
            given = dict(re.findall(r"\.(\w+)\(([^()]*)\)", rest))
            if rest.count(".expect") != sum(key.startswith("expect") for key in given):
                continue  # What it expects is computed.
            named = re.findall(r"\w+", given.get("tools", ""))
            message = messages.get(given.get("expect", "").strip())
            if ".expect" not in rest:
                continue
            if re.search(OTHER_MODES, rest) or (".expect(" in rest and message is None):
                continue
            if not template or not all(name in tools for name in named):
                continue
            content, reasoning, *call = [*texts(message or ""), "", "", "", ""][:4]
            listed = re.findall(r"{([^{}]*(?:{\s*})?\s*)}", given.get("expect_tool_calls", ""))
            calls = [call] * bool(call[0]) + [texts(one)[:2] for one in listed if texts(one)]
            yield Case(
                template.removesuffix(".jinja"),
                given.get("enable_thinking") != "false",
                [
                    {"name": name, "description": words, "parameters": json.loads(schema)}
                    for name, words, schema in (tools[name][:3] for name in named)
                ],
                texts(text)[0],
                "".join(texts(given.get("expect_reasoning", ""))) or reasoning,
                "".join(texts(given.get("expect_content", ""))) or content,
                [(name, arguments or "{}") for name, arguments in calls],
            )
