"""XQuAD's questions (google-deepmind/xquad, CC BY-SA 4.0), each with twenty passages of which one holds its answer."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

PASSAGES = 20


@dataclass(frozen=True)
class Case:
    question: str
    answers: list[str]
    passages: list[str]
    gold: int  # the index of the answer's passage


def read_cases(path: Path, same_article: bool) -> list[Case]:
    """The distractors are drawn at random from other articles, or are first all the rest of the question's own."""
    articles = [article["paragraphs"] for article in json.loads(path.read_text("utf-8"))["data"]]
    draw = random.Random(0)
    cases = []
    for article in articles:
        others = [paragraph["context"] for other in articles if other is not article for paragraph in other]
        for paragraph in article:
            for entry in paragraph["qas"]:
                passages = [each["context"] for each in (article if same_article else [paragraph])]
                passages += draw.sample(others, PASSAGES - len(passages))
                draw.shuffle(passages)
                answers = [answer["text"] for answer in entry["answers"]]
                cases.append(Case(entry["question"], answers, passages, passages.index(paragraph["context"])))
    return cases
