#!/usr/bin/env python3
"""Times miser's encoders over HTTP against ONNX Runtime in this process, and checks them against the reference."""

import argparse
import base64
import http.client
import json
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from sentence_transformers import CrossEncoder, SentenceTransformer
from served import Served, served
from tokenizers import Tokenizer

ENGLISH = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
Embed = Callable[[list[str]], np.ndarray]


def read_xquad(path: Path) -> tuple[list[str], list[str]]:
    """Each passage, and its first question."""
    paragraphs = [each for article in json.loads(path.read_text())["data"] for each in article["paragraphs"]]
    return [each["context"] for each in paragraphs], [each["qas"][0]["question"] for each in paragraphs]


def post(connection: http.client.HTTPConnection, path: str, body: dict[str, Any]) -> Any:
    connection.request("POST", path, json.dumps(body | {"truncate": True}).encode())
    return json.load(connection.getresponse())


def through_miser(server: Served, model: str) -> Embed:
    connection = http.client.HTTPConnection("127.0.0.1", server.port)

    def embed(texts: list[str]) -> np.ndarray:
        reply = post(connection, "/v1/embeddings", {"model": model, "input": texts, "encoding_format": "base64"})
        return np.stack([np.frombuffer(base64.b64decode(each["embedding"]), np.float32) for each in reply["data"]])

    return embed


def through_onnx(path: str, batch: int) -> Embed:
    """Texts are sorted by length, so that a batch has little padding."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    tokenizer = Tokenizer.from_file(hf_hub_download(ENGLISH, "tokenizer.json"))
    tokenizer.enable_truncation(256)
    tokenizer.no_padding()

    def embed(texts: list[str]) -> np.ndarray:
        tokens = [tokenizer.encode(text).ids for text in texts]
        order = np.argsort([len(ids) for ids in tokens])
        vectors = np.empty((len(texts), 384), np.float32)
        for first in range(0, len(order), batch):
            places = order[first : first + batch]
            ids = np.array([tokens[i] + [0] * (len(tokens[places[-1]]) - len(tokens[i])) for i in places])
            mask = (ids > 0).astype(np.int64)
            states = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})[0]
            vectors[places] = np.einsum("btd,bt->bd", states, mask.astype(np.float32))
        return vectors

    return embed


def seconds(embed: Embed, texts: list[str]) -> float:
    start = time.perf_counter()
    embed(texts)
    return time.perf_counter() - start


def cosines(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.asarray((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1))


def speed(args: argparse.Namespace, server: Served) -> None:
    passages, questions = read_xquad(args.xquad[0])
    expected = SentenceTransformer(ENGLISH, device="cpu").encode(passages)
    engines = {"miser": through_miser(server, ENGLISH)}
    for path in args.onnx:
        batch = min((1, 4, 16), key=lambda size: seconds(through_onnx(path, size), passages[:96]))
        engines[f"{Path(path).name}, batches of {batch}"] = through_onnx(path, batch)
    lone: dict[str, list[float]] = {name: [] for name in engines}
    bulk: dict[str, list[float]] = {name: [] for name in engines}
    for _ in range(args.rounds):
        for name, embed in engines.items():
            time.sleep(0.5)  # for the last engine's threads to stop spinning
            lone[name].append(median(seconds(embed, [question]) for question in questions))
            bulk[name].append(seconds(embed, passages))
    print(
        "| engine | one question | miser's lead | passages/s | miser's lead | lowest cosine |\n| --- |" + " --: |" * 5
    )
    for name, embed in engines.items():
        leads = [median(a / b for a, b in zip(times[name], times["miser"], strict=True)) for times in (lone, bulk)]
        print(
            f"| {name} | {1000 * median(lone[name]):.2f} ms | {leads[0]:.2f} |"
            f" {len(passages) / median(bulk[name]):.0f} |"
            f" {leads[1]:.2f} | {cosines(embed(passages), expected).min():.4f} |"
        )


def accuracy(args: argparse.Namespace, server: Served) -> None:
    for model, paths in ((ENGLISH, args.xquad[:1]), (MULTILINGUAL, args.xquad)):
        texts = [text for path in paths for part in read_xquad(path) for text in part]
        found = cosines(through_miser(server, model)(texts), SentenceTransformer(model, device="cpu").encode(texts))
        print(
            f"{model}: over {len(texts)} texts, the cosine is {found.mean():.5f} on average, {found.min():.5f} at least"
        )
    passages, questions = read_xquad(args.xquad[0])
    reference, connection = CrossEncoder(RERANKER, device="cpu"), http.client.HTTPConnection("127.0.0.1", server.port)
    same_best, same_pairs, errors = [], [], []
    for first in range(0, len(passages), 10):
        documents = passages[first : first + 10]
        expected = reference.predict([(questions[first], each) for each in documents])
        results = post(connection, "/v1/rerank", {"query": questions[first], "documents": documents})["results"]
        logits = np.array([each["logit"] for each in sorted(results, key=lambda each: each["index"])])
        same_best.append(logits.argmax() == expected.argmax())
        same_pairs += [(logits[i] > logits[j]) == (expected[i] > expected[j]) for i in range(10) for j in range(i)]
        errors += list(abs(logits - expected))
    print(f"{RERANKER}: the same best of ten for {sum(same_best)} of {len(same_best)} questions,", end=" ")
    print(f"{np.mean(same_pairs):.1%} of pairs in the same order, logits within {max(errors):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("xquad", type=Path, nargs="+", help="English first")
    parser.add_argument(
        "--onnx", nargs="+", default=[], help="files of all-MiniLM-L6-v2; without any, it checks accuracy"
    )
    parser.add_argument("--miser", type=Path, default="build/release/miser")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with served(args.miser, ENGLISH, *([] if args.onnx else [MULTILINGUAL, RERANKER])) as server:
        (speed if args.onnx else accuracy)(args, server)


if __name__ == "__main__":
    main()
