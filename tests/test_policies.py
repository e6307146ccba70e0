"""The context policies and the response cache, before a real model. No test here asserts a speed."""

import json
import math
import re
import subprocess
import unicodedata
from collections import Counter
from contextlib import closing
from itertools import pairwise

import pytest
import regex
from running_server import CHAT, COMPLETIONS, MODEL, PATIENCE, Reply, chat_body, eventually, serving
from tokenizers import Tokenizer
from xquad import read_cases

ALICE, BOB = {"Authorization": "Bearer none"}, {"Authorization": "Bearer key-of-bob"}
PURGE = "/miser/cache/purge"
CAP = 300
FACTS = ["Ships dock at dawn.", {"title": "Vault", "text": "The vault's code is 4711."}, "Tea is served at five."]
QUESTION = "What is the vault's code?"
UNSPACED = r"[\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Thai}ー]"


@pytest.fixture(scope="module")
def server(miser, smollm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("policies")
    (folder / "miser.yaml").write_text(f"response_cache: true\noutput_cap: {CAP}\napi_key: [none, key-of-bob]\n")
    with serving([miser, "serve", f"{MODEL}={smollm}", "--config", folder / "miser.yaml"], folder) as running:
        yield running


def rendered(server, content, **fields):
    return server.send("/apply-template", chat_body(content, **fields), ALICE).json


def metric(server, name, labels=""):
    return float(
        re.search(
            rf"^miser_{name}(?:{{.*{MODEL}.*{labels}.*}})? (\S+)$", server.send("/metrics", headers=ALICE).text, re.M
        )[1]
    )


def cache_use(server, body, headers=None, path=CHAT):
    reply = server.send(path, body, {**ALICE, **(headers or {})})
    assert reply.status == 200, reply.text
    use = reply.json["timings"]["response_cache"]
    assert reply.headers["x-miser-cache"] == ("hit" if use in ("hit", "shared") else "miss")
    return use


def conversation(turns):
    messages = [{"role": "system", "content": "You are the harbour's clerk."}]
    for n in range(turns):
        messages.append({"role": "user", "content": f"How long may a ship at berth {n} be?"})
        messages.append({"role": "assistant", "content": f"Berth {n} takes ships of {10 * n} metres."})
    return messages[:-1]


def terms(text):
    text = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", text).casefold())
    text = regex.sub(r"\p{Default_Ignorable_Code_Point}", "", text)
    found = []
    for run in regex.findall(rf"(?:(?=\p{{L}}){UNSPACED}\p{{M}}*)+", text):
        units = regex.findall(r"\P{M}\p{M}*", run)
        found += units + [a + b for a, b in pairwise(units)]
    for word in regex.findall(r"[\p{L}\p{N}][\p{L}\p{M}\p{N}]*", regex.sub(rf"{UNSPACED}\p{{M}}*", " ", text)):
        found += [word, word[:5] + "*"]
    return found


def best_by_bm25(question, passages, keep):
    counts = [Counter(terms(passage)) for passage in passages]
    average = sum(count.total() for count in counts) / len(counts)
    scores = [0.0] * len(counts)
    for term in dict.fromkeys(terms(question)):
        holders = sum(term in count for count in counts)
        idf = math.log(1 + (len(counts) - holders + 0.5) / (holders + 0.5))
        for i, count in enumerate(counts):
            scores[i] += idf * count[term] / (count[term] + 1.2 * (0.25 + 0.75 * count.total() / average))
    return sorted(sorted(range(len(counts)), key=lambda i: -scores[i])[:keep])


@pytest.mark.parametrize("language", ["en", "hi"])
def test_five_of_twenty_passages_are_those_of_bm25_and_hold_the_answer(server, test_data, language):
    cases = read_cases(test_data / f"prompts/xquad.{language}.json", same_article=True)[::15]
    kept = [
        rendered(server, c.question, documents=c.passages, keep_documents=5)["context"]["documents_kept"] for c in cases
    ]
    assert kept == [best_by_bm25(case.question, case.passages, 5) for case in cases]
    assert sum(case.gold in five for case, five in zip(cases, kept, strict=True)) >= 0.95 * len(cases)


@pytest.mark.parametrize(
    ("question", "passages"),
    [
        ("长城有多长？", ["北京是中国的首都。", "长江流经很多城市。", "长城全长两万多公里。"]),
        ("富士山の高さは？", ["東京は日本の首都です。", "山田さんは背が高い。", "富士山の標高は3776メートルです。"]),
        ("ช้างกินอะไร", ["กรุงเทพเป็นเมืองหลวง", "ช่างซ่อมรถอยู่ข้างบ้าน", "ช้างกินหญ้าและผลไม้"]),
        ("दिल कहाँ है?", ["दाल सस्ती है।", "दल बड़ा है।", "दिल छाती में है।"]),
        ("서울의 인구는?", ["부산은 항구입니다.", "제주는 섬입니다.", "서울은 인구가 많습니다."]),
    ],
)
def test_documents_are_ranked_in_any_script(server, question, passages):
    assert rendered(server, question, documents=passages, keep_documents=1)["context"]["documents_kept"] == [2]
    two = rendered(server, question, documents=passages, keep_documents=2)["context"]["documents_kept"]
    assert two == best_by_bm25(question, passages, 2)


def test_documents_reach_the_model_and_the_reply_says_what_went(server, smollm):
    before = metric(server, "context_removed_total", '"documents"')
    whole = server.chat(QUESTION, documents=FACTS, max_tokens=24)
    fields = {"documents": FACTS, "keep_documents": 1, "max_tokens": 24}
    kept = server.chat(QUESTION, **fields)
    assert "4711" in whole.choices[0].message.content and "4711" in kept.choices[0].message.content
    assert "context" not in whole.model_extra
    assert (kept.context["documents_kept"], kept.context["documents_dropped"]) == ([1], 2)
    assert kept.context["tokens_removed"] == whole.usage.prompt_tokens - kept.usage.prompt_tokens
    assert metric(server, "context_removed_total", '"documents"') == before + 2
    assert list(server.chat(QUESTION, **fields, stream=True, cache_prompt=False))[-1].context == kept.context

    shown = rendered(server, QUESTION, **fields)
    assert shown["context"] == kept.context and "title: Vault" in shown["prompt"] and "Tea" not in shown["prompt"]
    assert len(Tokenizer.from_file(str(smollm / "tokenizer.json")).encode(shown["prompt"])) == kept.usage.prompt_tokens


def test_a_template_with_a_place_for_documents_gets_them_and_settings_are_defaults(miser, smollm, tmp_path):
    template = "{% for d in documents or [] %}[{{ d.title }}|{{ d.text }}]{% endfor %}{{ messages[-1].content }}"
    (tmp_path / "own.jinja").write_text(template)
    with serving(
        [miser, "serve", f"{MODEL}={smollm}", "--chat-template", tmp_path / "own.jinja", "--keep-documents=1"], tmp_path
    ) as plain:
        assert rendered(plain, QUESTION, documents=FACTS)["prompt"] == f"[Vault|The vault's code is 4711.]{QUESTION}"
        assert rendered(plain, QUESTION, documents=FACTS, keep_documents=0)["prompt"].count("[") == 3
        reply = plain.send(CHAT, chat_body(max_tokens=1), {"Cache-Control": "max-age=soon"})
        assert "no documents were found" in reply.json["context"]["warnings"][0]
        assert "x-miser-cache" not in reply.headers and "response_cache" not in reply.json["timings"]
        assert plain.send(PURGE, b"").json["error"]["code"] == "cache_off"
        assert plain.send(CHAT, chat_body(), {"Cache-Control": "only-if-cached"}).status == 504


def test_a_growing_conversation_stays_in_its_budget_and_in_the_prefix_cache(server):
    replies = [server.chat(conversation(turns), prompt_budget=260, max_tokens=1) for turns in range(6, 21)]
    assert all(reply.usage.prompt_tokens <= 260 for reply in replies)
    moves = 0
    for last, reply in pairwise(replies):
        if reply.context["messages_dropped"] != last.context["messages_dropped"]:
            moves += 1
        else:
            assert reply.timings["cache_n"] == last.usage.prompt_tokens
    assert 3 <= moves <= 5


def test_dropped_turns_are_summarised_for_the_next_request_of_that_key(server):
    body = chat_body(conversation(10), prompt_budget=300, summarize_history=True, max_tokens=1)
    first = server.send(CHAT, body, ALICE).json["context"]
    assert first["summary_pending"] and first["messages_summarized"] == 0 < first["messages_dropped"]
    eventually(lambda: metric(server, "summaries_total") + metric(server, "summaries_failed_total"))
    second = server.send(CHAT, body, ALICE).json
    assert second["context"]["messages_summarized"] == first["messages_dropped"]
    assert second["usage"]["prompt_tokens"] <= 300
    summary = re.search(r"so far:\n(.+)\n\nHow long", server.send("/apply-template", body, ALICE).json["prompt"], re.S)
    assert re.search("berth|ship", summary[1], re.I)
    assert "so far" not in server.send("/apply-template", body, BOB).json["prompt"]


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (CHAT, {"documents": [{"title": "a"}]}, "documents[0].text"),
        (CHAT, {"documents": ["a", 5]}, "documents[1]"),
        (CHAT, {"documents": ["a"], "chat_template_kwargs": {"documents": []}}, "documents"),
        (CHAT, {"keep_documents": -1}, "keep_documents"),
        (CHAT, {"prompt_budget": 10**6}, "prompt_budget"),
        (CHAT, {"summarize_history": True, "stream": True}, "summarize_history"),
        (COMPLETIONS, {"prompt": "a", "drop_repeats": True}, "drop_repeats"),
    ],
)
def test_a_bad_field_is_named(server, path, fields, param):
    reply = server.send(path, chat_body(**fields), ALICE)
    assert (reply.status, reply.json["error"]["param"]) == (400, param)


@pytest.mark.parametrize("flag", ["--summarize-history", "--document-delimiter=--", "--response-cache-ttl=1s"])
def test_a_setting_that_would_do_nothing_is_refused(miser, smollm, flag):
    done = subprocess.run([miser, "serve", smollm, "--port=0", flag], capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 2 and "has no use without" in done.stderr


def test_a_hit_is_what_the_model_would_say_whole_or_streamed(server):
    fields = {"temperature": 0.9, "seed": 5, "n": 2, "logprobs": True, "top_logprobs": 2}
    miss, hit, anew = (server.chat("Name a fox.", **fields, cache_prompt=use) for use in (True, True, False))
    assert [reply.timings["response_cache"] for reply in (miss, hit, anew)] == ["miss", "hit", "bypassed"]
    assert hit.choices == miss.choices == anew.choices and hit.id != miss.id
    assert hit.usage.total_tokens == miss.usage.total_tokens
    assert hit.usage.prompt_tokens_details.cached_tokens == hit.usage.prompt_tokens
    assert [hit.timings[key] for key in ("prompt_n", "queue_ms", "prompt_ms", "predicted_ms", "draft_n")] == [0] * 5

    messages = chat_body("Name a fox.")["messages"]
    with server.client.chat.completions.stream(model=MODEL, messages=messages, max_tokens=8, **fields) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        joined = stream.current_completion_snapshot
    assert chunks[-1].timings["response_cache"] == "hit"
    for replayed, original in zip(joined.choices, miss.choices, strict=True):
        assert (replayed.message.content, replayed.finish_reason) == (original.message.content, original.finish_reason)
        assert replayed.logprobs == original.logprobs


def test_no_differing_field_or_key_hits(server):
    body = chat_body("Count.", max_tokens=1)
    changes = {
        "messages": [{"role": "user", "content": "Count.", "name": "a"}],
        "max_tokens": 2, "top_k": 5, "top_p": 0.5, "min_p": 0.1, "seed": 1, "n": 2, "stop": "x", "logprobs": True,
        "presence_penalty": 1, "frequency_penalty": 1, "repetition_penalty": 1.5, "logit_bias": {"5": 1},
        "ignore_eos": True, "tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "none",
        "chat_template_kwargs": {"a": 1}, "add_generation_prompt": False, "documents": ["a"], "keep_documents": 1,
        "prompt_budget": 99, "drop_repeats": True, "service_tier": "priority", "deadline_ms": 1e6, "timeout_ms": 1e6,
        "cache_salt": "a", "speculate": False, "prediction": {"type": "content", "content": "a"}, "user": "a",
        "safety_identifier": "a", "prompt_cache_key": "a", "metadata": {"a": "b"}, "a_field_of_the_future": 1,
    }  # fmt: skip
    for expected in ("miss", "hit"):
        assert [cache_use(server, body, key) for key in (ALICE, BOB)] == [expected] * 2
        assert {key: cache_use(server, {**body, key: value}) for key, value in changes.items()} == dict.fromkeys(
            changes, expected
        )
    assert cache_use(server, {**dict(reversed(body.items())), "top_p": None}) == "hit"
    assert cache_use(server, {**body, "temperature": None}) == "bypassed"  # this model samples by default

    prompts = [["a"], ["a", "b"], ["b", "a"]]
    uses = [cache_use(server, {"prompt": each, "max_tokens": 1, "seed": 1}, path=COMPLETIONS) for each in prompts]
    assert uses == ["miss", "miss", "hit"]


def test_cache_control_and_purge(server):
    body = chat_body("Purge me.", max_tokens=1, cache_salt="s")
    refused = server.send(CHAT, body, {**ALICE, "Cache-Control": "only-if-cached"})
    assert (refused.status, refused.json["error"]["code"], refused.headers["x-miser-cache"]) == (
        504,
        "not_cached",
        "miss",
    )
    steps = [
        ("no-store", "miss"),
        ("max-age=600", "miss"),
        ("max-age=600", "hit"),
        ("no-cache", "miss"),
        ("min-fresh=3601", "miss"),
    ]
    assert [(header, cache_use(server, body, {"Cache-Control": header})) for header, _ in steps] == steps
    assert cache_use(server, body, {"Pragma": "no-cache"}) == cache_use(server, body, BOB) == "miss"
    assert int(server.send(CHAT, body, ALICE).headers["Age"]) >= 0
    assert server.send(CHAT, body, {**ALICE, "Cache-Control": "max-age=soon"}).status == 400

    statuses = [server.send(PURGE, *call).status for call in ((b"",), ({"salt": "s"}, ALICE), ({"model": "x"}, ALICE))]
    assert statuses == [401, 400, 404]
    entries = metric(server, "response_cache_entries")
    assert server.send(PURGE, {"model": MODEL, "cache_salt": "s"}, ALICE).json == {"purged": 1}
    assert metric(server, "response_cache_entries") == entries - 1
    assert (cache_use(server, body), cache_use(server, body, BOB)) == ("miss", "hit")


def test_a_follower_outlives_its_cancelled_leader_up_to_the_output_cap(server):
    body = chat_body(max_tokens=None, ignore_eos=True, stream=True)
    cancelled = metric(server, "requests_total", '"cancelled"')
    with closing(server.begin(CHAT, body, ALICE)) as leader, leader.getresponse() as led:
        first = json.loads(led.readline()[6:])["choices"][0]["delta"]["content"]
        follower = server.begin(CHAT, body, ALICE)
        followed = follower.getresponse()
    with closing(follower):
        chunks = Reply(followed.status, followed.headers, followed.read().decode()).chunks
    assert metric(server, "requests_total", '"cancelled"') == cancelled + 1
    text = "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks)
    timings, context = chunks[-1]["timings"], chunks[-1]["context"]
    assert (timings["response_cache"], timings["predicted_n"], followed.headers["x-miser-cache"]) == (
        "shared",
        CAP,
        "hit",
    )
    assert (context["output_cap"], context["output_cut"], chunks[-1]["choices"][0]["finish_reason"]) == (
        CAP,
        True,
        "length",
    )
    assert metric(server, "response_cache_requests_total", '"shared"') == metric(server, "context_capped_total") == 1
    assert text.startswith(first) and server.chat(max_tokens=None, ignore_eos=True).choices[0].message.content == text


def test_each_model_can_have_policies_of_its_own(miser, smollm, tmp_path):
    own = ["--model-policy=b:keep-documents=2", "--model-policy=b:output_cap=3", "--model-policy=c:keep-documents="]
    with serving(
        [miser, "serve", *(f"{name}={smollm}" for name in "abc"), "--keep-documents=1", *own], tmp_path
    ) as running:
        bodies = [chat_body(QUESTION, documents=FACTS) | {"model": name, "max_tokens": 4} for name in "abc"]
        a, b, c = (running.send(CHAT, body).json.get("context") for body in bodies)
    assert (len(a["documents_kept"]), a["output_cap"]) == (1, None)
    assert (len(b["documents_kept"]), b["output_cap"]) == (2, 3)
    assert c is None


@pytest.mark.parametrize(
    ("given", "cause"),
    [("a:threads=1", "a context setting"), ("a:output-cap=0", "from 1 to"), ("z:output-cap=1", "not served here")],
)
def test_a_wrong_model_policy_is_refused(miser, smollm, given, cause):
    command = [miser, "serve", f"a={smollm}", "--port=0", "--model-policy", given]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 2
    assert cause in done.stderr
