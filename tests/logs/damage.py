"""What happens to a log between the terminal and the person who reads it."""

import html
import json
import re

DAMAGES = {}


def damage(function):
    DAMAGES[function.__name__] = function
    return function


def prefixed(text, prefix):
    return "".join(prefix() + line for line in text.splitlines(keepends=True))


def clock(random):
    return f"{random.randrange(24):02}:{random.randrange(60):02}:{random.randrange(60):02}"


@damage
def rank(text, random):
    label = f"[rank{random.randrange(64)}]:" + random.choice(["", " "])
    return prefixed(text, lambda: label)


@damage
def glog(text, random):
    return prefixed(text, lambda: f"E0312 {clock(random)}.120000 4242 torch/_dynamo/convert_frame.py:1233] [3/0] ")


@damage
def vllm(text, random):
    worker = random.choice(["(VllmWorker rank=1 pid=77)", "(EngineCore_DP0 pid=32)", "(Worker_TP3 pid=9)"])
    return prefixed(text, lambda: f"\x1b[1;36m{worker}\x1b[0;0m ERROR 05-22 {clock(random)} [core.py:470] ")


@damage
def ray(text, random):
    return prefixed(text, lambda: "(RayTrainWorker pid=1234, ip=10.0.0.7) ")


@damage
def compose(text, random):
    return prefixed(text, lambda: "trainer-1  | ")


@damage
def slurm(text, random):
    return prefixed(text, lambda: " 3: ")


@damage
def timestamps(text, random):
    form = random.choice(["2025-03-04T{}.1234567Z ", "[2025-03-04 {},123] ", "[{}.938]: ", "2025-03-04 {} "])
    return prefixed(text, lambda: form.format(clock(random)))


@damage
def pytest_margin(text, random):
    return prefixed(text, lambda: "E       ")


@damage
def quoted(text, random):
    return prefixed(text, lambda: "> ")


@damage
def docker_json(text, random):
    entries = ({"log": line, "stream": "stderr", "time": "2025-03-04T10:00:00Z"} for line in text.splitlines(True))
    return "\n".join(json.dumps(entry, separators=(",", ":")) for entry in entries)


@damage
def colours(text, random):
    return re.sub(
        r"\w+",
        lambda word: f"\x1b[{random.choice([31, '1;35'])}m{word[0]}\x1b[0m" if random.random() < 0.2 else word[0],
        text,
    )


@damage
def progress_bars(text, random):
    bar = "\rEpoch 3:  42%|\u2588\u2588\u258f   | 21/50 [00:07<00:09,  3.01it/s, loss=0.31]"
    for _ in range(6):
        at = random.randrange(len(text))
        text = text[:at] + "\0" + text[at:]
    return text.replace("\0", bar)


@damage
def newlines_lost(text, random):
    return text.replace("\n", " ")


@damage
def newlines_spelt_out(text, random):
    return text.replace("\n", "\\n")


@damage
def inside_json(text, random):
    return json.dumps({"level": "error", "message": text})


@damage
def inside_repr(text, random):
    return repr(text)


@damage
def markdown(text, random):
    return re.sub(r"<\w+>", "", re.sub(r"\b__(\w+?)__\b", r"\1", text)).replace("`", "").replace("**", "")


@damage
def markdown_escapes(text, random):
    return text.replace("_", "\\_")


@damage
def html_entities(text, random):
    return html.escape(text)


@damage
def prose(text, random):
    before = "Hi! My model uses a tensor subclass and hooks. Error: it will not compile. The log:"
    after = "I tried tqdm and print too. Is this a CUDA graph problem? Thanks!"
    fence = random.choice(["```\n", ""])
    return f"{before}\n\n{fence}{text}\n{fence}\n{after}\n"


@damage
def indentation_lost(text, random):
    return re.sub(r"(?m)^[ \t]+", "", text)


@damage
def double_spaced(text, random):
    return text.replace("\n", "\n\n")


@damage
def wrapped(text, random):
    width = random.randrange(80, 160)
    return "\n".join(line[at : at + width] for line in text.splitlines() for at in range(0, len(line) + 1, width))


@damage
def crlf(text, random):
    return text.replace("\n", "\r\n")


@damage
def windows_paths(text, random):
    def convert(path):
        return "C:" + path[0].replace("lib/python3.11", "Lib").replace("/", "\\")

    return re.sub(r"/(?:opt|home|usr)/[\w./-]+\.py", convert, text)


@damage
def notebook(text, random):
    """IPython rewrites the traceback, but not the frames inside a message."""

    def listing(frame):
        file, line, function, source = frame.groups()
        return f"File {file}:{line}, in {function}(*args)\n    {int(line) - 1} try:\n--> {line} {source}\n\n"

    def convert(stack):
        frames = re.sub(r'  File "(.*)", line (\d+), in (.*)\n(?:    (.*)\n)?(?:    .*\n)*', listing, stack[1])
        name = stack[2].rpartition(".")[2]
        return f"{'-' * 75}\n{name}      Traceback (most recent call last)\n{frames}{name}"

    return re.sub(r"(?m)^Traceback \(most recent call last\):\n((?:  .*\n)+)([\w.]+)", convert, text)


@damage
def pytest_short(text, random):
    def convert(stack):
        frames = re.sub(r'  File "(.*)", line (\d+), in (.*)', r"\1:\2: in \3", stack[1])
        return f"____ test_model ____\n{frames}" + prefixed(stack[2], lambda: "E   ")

    return re.sub(
        r"(?m)^Traceback \(most recent call last\):\n((?:  .*\n)+)((?:(?!Traceback|The above|During).*\n)+)",
        convert,
        text,
    )


def interleaved(texts, random):
    """Several ranks' logs, line by line in a random order."""
    queues = [[f"[rank{rank}]: {line}" for line in reversed(text.splitlines())] for rank, text in enumerate(texts)]
    lines = []
    while queues := [queue for queue in queues if queue]:
        lines.append(random.choice(queues).pop())
    return "\n".join(lines)
