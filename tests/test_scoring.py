"""The scorers, through `miser eval`, against definitions written in Python."""

import json
import random
import re
import string
import unicodedata
from collections import Counter

import pytest
import regex
from quiz import answering, run, task_file
from scripted_endpoint import scripted_endpoint


def squad_words(text):
    """As SQuAD's evaluation script normalises."""
    text = "".join(c for c in text.lower() if c not in string.punctuation)
    return re.sub(r"\b(a|an|the)\b", " ", text).split()


def world_words(text):
    """The same for any script, as docs/eval.md words it."""
    text = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())
    text = regex.sub(r"[\p{P}\p{Default_Ignorable_Code_Point}]|[" + re.escape(string.punctuation) + "]", "", text)
    text = regex.sub(r"\d", lambda digit: str(int(digit[0])), text)
    text = regex.sub(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}]\p{M}*", r" \g<0> ", text)
    return [word for word in text.split() if word not in ("a", "an", "the")]


def f1(expected, given):
    shared = sum((Counter(expected) & Counter(given)).values())
    if shared == 0:
        return 0
    precision, recall = shared / len(given), shared / len(expected)
    return 2 * precision * recall / (precision + recall)


@pytest.fixture
def scores(miser, tmp_path):
    def of(cases, *flags):
        """Each case is the acceptable answers and a reply."""
        path = task_file(tmp_path / "tasks.jsonl", ({"answers": answers} for answers, _ in cases))
        with scripted_endpoint(answering(lambda i: cases[i][1])) as (url, _):
            done = run(miser, "eval", url, "--tasks", path, "--json", *flags)
        assert done.returncode == 0, done.stderr
        return [result["model"]["score"] for result in json.loads(done.stdout)["tasks"]["results"]]

    return of


def check_word_scorers(scores, cases, words):
    cases = [(answers, reply) for answers, reply in cases if all(map(words, answers))]
    exact = [max(words(answer) == words(reply) for answer in answers) for answers, reply in cases]
    overlap = [max(f1(words(answer), words(reply)) for answer in answers) for answers, reply in cases]
    assert 0.05 < sum(exact) / len(cases) < 0.95
    assert scores(cases, "--scorer", "exact") == exact
    assert scores(cases, "--scorer", "f1") == pytest.approx(overlap)


ENGLISH = ["The", "a", "an", "Ada", "ada's", "U.S.", "us", "3.5", "35", "the-end", "theory", "$5", "(A)", "--", "\n"]
WORLD = ["दिल्ली", "दिल्ली।", "\u0958", "\u0915\u093c", "३०८", "308", "北京", "京。", "น้ำ", "서울"]
WORLD += ["ＡＤＡ", "Straße", "«é»", "e\u0301", "the"]


@pytest.mark.parametrize(("pieces", "words"), [(ENGLISH, squad_words), (WORLD, world_words)])
def test_exact_match_and_f1_agree_with_python(scores, pieces, words):
    draw = random.Random(1)

    def phrase():
        return "".join(draw.choice(pieces) + draw.choice(["", " ", " ", ", "]) for _ in range(draw.randint(1, 4)))

    cases = [([phrase(), phrase()], phrase()) for _ in range(300)]
    cases += [(answers, f"The {answers[1].upper()}!") for answers, _ in cases[:60]]
    check_word_scorers(scores, cases, words)


@pytest.mark.parametrize(("language", "words"), [("en", squad_words), ("hi", world_words)])
def test_they_agree_on_spans_of_xquad(scores, test_data, language, words):
    draw = random.Random(2)
    cases = []
    for article in json.loads((test_data / f"prompts/xquad.{language}.json").read_text("utf-8"))["data"]:
        for paragraph in article["paragraphs"]:
            for question in paragraph["qas"]:
                text, start = question["answers"][0]["text"], question["answers"][0]["answer_start"]
                before, after = draw.choice([0, 0, 4, 20]), draw.choice([0, 1, 20])
                reply = paragraph["context"][max(0, start - before) : start + len(text) + after]
                if language != "en" or (text + reply).isascii():
                    cases.append(([text], reply))
    check_word_scorers(scores, cases, words)


def test_the_last_number_of_a_gsm8k_solution_is_found(scores, test_data):
    solutions = [json.loads(line)["answer"] for line in (test_data / "prompts/gsm8k.jsonl").read_text().splitlines()]
    finals = [int(solution.split("####")[1].replace(",", "")) for solution in solutions]
    forms = ["{}", "It takes 3 steps, so **{:,}**.", "${:,.2f}", "{}.5", "{} or 0.25"]
    cases = [([solution], forms[i % 5].format(finals[i])) for i, solution in enumerate(solutions)]
    assert scores(cases) == [i % 5 < 3 for i in range(len(cases))]
