"""Time the server against `generate`, and four requests at once against one. Use an idle machine.

The same four prompts are answered in three ways, taking turns. Times are whole answers, prompt
included. The prefix cache is off, since it would spare the server work that `generate` does.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

from mlx_mtp import generate, load
from mlx_mtp.chat import templates
from mlx_mtp.chat.sampling import sampling_options

PROMPTS = [
    "Explain in detail how a bicycle's gears work.",
    "Write a Python class for a priority queue, with docstrings.",
    "Write a long story about a lighthouse keeper.",
    "Describe ten steps for planning a vegetable garden.",
]
TEMPERATURE = 0.6


def through_server(port, number, args):
    body = {
        "messages": [{"role": "user", "content": PROMPTS[number]}],
        "temperature": TEMPERATURE,
        "seed": number,
        "max_tokens": args.tokens,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    connection = HTTPConnection("127.0.0.1", port)
    connection.request("POST", "/v1/chat/completions", json.dumps(body))
    lines = connection.getresponse()
    *chunks, last = [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]
    text = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
    return text, last["usage"]["completion_tokens"]


def through_library(model, tokenizer, number, args):
    text = templates.render(tokenizer, [{"role": "user", "content": PROMPTS[number]}])
    settings = model.default_sampling(templates.opens_thinking(tokenizer, text))
    options = sampling_options(settings | {"temp": TEMPERATURE, "seed": number})
    prompt = templates.encode_rendered(tokenizer, text)
    depth = int(args.depth) if args.depth.isdecimal() else args.depth
    return generate(model, tokenizer, prompt, max_tokens=args.tokens, depth=depth, **options)


def timed(work, *arguments):
    started = time.perf_counter()
    return work(*arguments), time.perf_counter() - started


def one_repeat(model, tokenizer, port, args, is_reversed):
    """Seconds for all the prompts in each way, and the tokens in their answers."""
    ways = {
        "generate": lambda number: through_library(model, tokenizer, number, args),
        "one at a time": lambda number: through_server(port, number, args),
    }
    seconds, answers = dict.fromkeys(ways, 0.0), {name: [] for name in ways}
    for number in range(len(PROMPTS)):
        for name in reversed(ways) if is_reversed else ways:
            answer, took = timed(ways[name], number)
            answers[name].append(answer)
            seconds[name] += took
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        at_once = lambda: list(pool.map(ways["one at a time"], range(len(PROMPTS))))  # noqa: E731
        together, seconds["four at once"] = timed(at_once)
    pairs = zip(answers["generate"], together, strict=True)
    if together != answers["one at a time"] or not all(a.endswith(b) for a, (b, _) in pairs):
        sys.exit("The answers differ between the three ways.")
    return seconds, sum(tokens for _, tokens in together)


def report(repeats):
    for name in repeats[0][0]:
        speed = statistics.median(tokens / seconds[name] for seconds, tokens in repeats)
        print(f"{name:>14}: {speed:6.1f} tokens/s")
    for way, base, target in (
        ("one at a time", "generate", 0.95),
        ("four at once", "one at a time", 1.5),
    ):
        ratios = [seconds[base] / seconds[way] for seconds, _ in repeats]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{way} / {base}: {statistics.median(ratios):.2f} ({spread}; target {target})")
    print(f"Medians of {len(repeats)} repeats of {repeats[0][1]} tokens. The texts were the same.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="(default: this machine's)")
    parser.add_argument("--depth", default="auto")
    parser.add_argument("--tokens", type=int, default=160, help="the most in an answer")
    parser.add_argument("--seconds", type=float, default=70, help="start no repeat after this")
    args = parser.parse_args()

    model, tokenizer = load(args.model)
    flags = ["--port", "0", "--prompt-cache-mb", "0", "--depth", args.depth]
    flags += ["--model", args.model] if args.model else []
    command = [sys.executable, "-m", "mlx_mtp", "serve", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            line = ""
            for line in server.stderr:
                if found := re.search(r"serving .* at http://127.0.0.1:(\d+)", line):
                    break
            else:
                sys.exit(f"The server did not start: {line}")
            threading.Thread(target=server.stderr.read, daemon=True).start()
            deadline, repeats = time.monotonic() + args.seconds, []
            while len(repeats) < 2 or time.monotonic() < deadline:
                repeats.append(one_repeat(model, tokenizer, int(found[1]), args, len(repeats) % 2))
            report(repeats[1:])  # the first warms both up
        finally:
            server.terminate()
            server.wait()


if __name__ == "__main__":
    main()
