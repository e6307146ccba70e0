#!/usr/bin/env python3
"""Times a model's MTP layer, or its assistant, at forced rates of acceptance, on two threads.

The layers run as usual, and each of their samples is then replaced: with that chance by the token that plain decoding
gave, and else by another. It needs the tests' packages, tests/ in PYTHONPATH, and the build's layer_replies.
"""

import argparse
import statistics
from pathlib import Path
from typing import Any

import numpy as np
from draft_layers import layer_replies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--assistant", type=Path, help="without it, the model's MTP layer drafts")
    parser.add_argument("--rates", type=float, nargs="+", default=[0, 0.65, 0.8, 0.9])
    parser.add_argument("--prompt", type=int, default=256, help="tokens")
    parser.add_argument("--reply", type=int, default=200, help="tokens")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--build", type=Path, default=Path("build/release"))
    args = parser.parse_args()

    random = np.random.default_rng(0)
    job = {"prompt": random.integers(0, 1000, args.prompt).tolist(), "max_tokens": args.reply}
    usual = {"model": args.model, "round_microseconds": None, "context": args.prompt + args.reply, "step_tokens": 512}
    drafter = {"assistant": args.assistant} if args.assistant else {"mtp": True}
    replies: dict[float | None, list[Any]] = {rate: [] for rate in (None, *args.rates)}
    for _ in range(args.repeats):
        plain = layer_replies(args.build, [job | {"speculate": False}], **usual)["replies"][0]
        replies[None].append(plain)
        for rate in args.rates:
            right = random.permutation(args.reply) < rate * args.reply
            guesses = np.where(right, plain["tokens"], np.array(plain["tokens"]) ^ 1).tolist()
            reply = layer_replies(args.build, [job | {"guesses": guesses}], **usual | drafter)["replies"][0]
            assert (reply["tokens"], reply["logprobs"]) == (plain["tokens"], plain["logprobs"])
            replies[rate].append(reply)

    print("| acceptance | prefill, tokens/s | decode, tokens/s | its range | tokens a step |")
    print("| --: " * 5 + "|")
    for rate, runs in replies.items():
        prefill = statistics.median(args.prompt / run["first_token"] for run in runs)
        decode = [(args.reply - 1) / (run["last_token"] - run["first_token"]) for run in runs]
        per_step = statistics.mean((args.reply - 1) / (args.reply - 1 - run["accepted"]) for run in runs)
        print(
            f"| {'plain' if rate is None else rate} | {prefill:.1f} | {statistics.median(decode):.1f} "
            f"| {min(decode):.1f} to {max(decode):.1f} | {per_step:.2f} |"
        )


if __name__ == "__main__":
    main()
