#!/usr/bin/env python3
"""Prints a workload to tune on: XQuAD's questions for an assistant that retrieves twenty passages."""

import argparse
import json
from pathlib import Path

from xquad import read_cases

INSTRUCTIONS = (Path(__file__).resolve().parents[1] / "examples/assistant/instructions.txt").read_text("utf-8")
SYSTEM = f"""{INSTRUCTIONS}
Readers see your reply on a small screen at the enquiry desk, and other readers are waiting behind them. So the most \
important rule comes last: answer briefly, with the few words of the passage that answer the question."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("xquad", type=Path, help="xquad.en.json")
    for case in read_cases(parser.parse_args().xquad, same_article=True):
        question = f"Answer briefly from the documents above.\nQuestion: {case.question}"
        messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
        body = {"messages": messages, "documents": case.passages, "temperature": 0, "max_tokens": 32}
        print(json.dumps({"body": body, "answers": case.answers, "scorer": "contains"}))


if __name__ == "__main__":
    main()
