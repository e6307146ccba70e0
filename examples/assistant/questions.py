"""Prints XQuAD's questions and their answers as a workload, in a shuffled order that is always the same."""

import argparse
import json
import random
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("xquad", type=Path, help="xquad.en.json")
articles = json.loads(parser.parse_args().xquad.read_text("utf-8"))["data"]
entries = [entry for article in articles for paragraph in article["paragraphs"] for entry in paragraph["qas"]]
random.Random(0).shuffle(entries)
for entry in entries:
    answers = [answer["text"] for answer in entry["answers"]]
    print(json.dumps({"prompt": entry["question"], "answers": answers, "scorer": "contains"}))
