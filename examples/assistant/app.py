"""A library's assistant, which answers from XQuAD's passages. docs/tutorial.md makes it fast."""

import argparse
import json
import math
import re
import textwrap
from collections import Counter
from collections.abc import AsyncIterator
from datetime import datetime
from pathlib import Path

import uvicorn
from fastapi import FastAPI
from fastapi.responses import PlainTextResponse, StreamingResponse
from openai import AsyncOpenAI
from openai.types.chat import ChatCompletionMessageParam
from openinference.instrumentation.openai import OpenAIInstrumentor
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.instrumentation.fastapi import FastAPIInstrumentor
from opentelemetry.instrumentation.httpx import HTTPX2ClientInstrumentor
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PASSAGES = 6
PASSAGE_LENGTH = 700  # characters
INSTRUCTIONS = Path(__file__).with_name("instructions.txt").read_text("utf-8")
TASK = "Answer the question from these documents, and then explain the background in a full paragraph."

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("xquad", type=Path, help="xquad.en.json")
parser.add_argument("--port", type=int, default=8000)
parser.add_argument("--time-last", action="store_true", help="tell the time after the instructions, not before them")
parser.add_argument("--stream", action="store_true", help="pass the reply on as it is written")
options = parser.parse_args()

app = FastAPI()
telemetry = TracerProvider(resource=Resource.create({"service.name": "assistant"}))
telemetry.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))  # to localhost:4318
FastAPIInstrumentor.instrument_app(app, tracer_provider=telemetry)
HTTPX2ClientInstrumentor().instrument(tracer_provider=telemetry)
OpenAIInstrumentor().instrument(tracer_provider=telemetry)
tracer = telemetry.get_tracer("assistant")
client = AsyncOpenAI(api_key="none")  # its address is OPENAI_BASE_URL


def words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))


articles = json.loads(options.xquad.read_text("utf-8"))["data"]
paragraphs = [each["context"] for article in articles for each in article["paragraphs"]]
library = {passage: words(passage) for each in paragraphs for passage in textwrap.wrap(each, PASSAGE_LENGTH)}
frequency = Counter(word for passage in library.values() for word in passage)


def retrieve(question: str) -> list[str]:
    """The passages that share the rarest words with the question."""
    asked = words(question)

    def relevance(passage: str) -> float:
        return math.fsum(math.log(len(library) / frequency[word]) for word in asked & library[passage])

    with tracer.start_as_current_span("retrieve"):
        return sorted(library, key=relevance, reverse=True)[:PASSAGES]


def prompt(question: str) -> list[ChatCompletionMessageParam]:
    now = f"It is now {datetime.now():%Y-%m-%d %H:%M:%S}.\n"
    documents = "".join(f"<document>{passage}</document>\n" for passage in retrieve(question))
    return [
        {"role": "system", "content": INSTRUCTIONS + now if options.time_last else now + INSTRUCTIONS},
        {"role": "user", "content": f"{documents}\nQuestion: {question}\n{TASK}"},
    ]


async def answer(question: str) -> AsyncIterator[str]:
    chunks = await client.chat.completions.create(
        model=MODEL,
        messages=prompt(question),
        temperature=0,
        max_tokens=128,
        stream=True,
        stream_options={"include_usage": True},
    )
    async for chunk in chunks:
        if chunk.choices and chunk.choices[0].delta.content:
            yield chunk.choices[0].delta.content


@app.post("/ask")
async def ask(body: dict[str, str]) -> object:
    pieces = answer(body["question"])
    if options.stream:
        return StreamingResponse(pieces, media_type="text/plain")
    return PlainTextResponse("".join([piece async for piece in pieces]))


uvicorn.run(app, port=options.port, access_log=False)
