"""The server gives what `Summarizer` gives, to any number of clients, and refuses the rest quickly."""

import json
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import InferenceClient
from prometheus_client.parser import text_string_to_metric_families

from t5x_ru import Summarizer
from t5x_ru.decoding.options import DecodingOptions
from t5x_ru.serving.batcher import Batcher, ServedJob
from t5x_ru.serving.limits import Refusal, ServerLimits

import tiny

pytestmark = pytest.mark.filterwarnings("ignore::t5x_ru.NoticeWarning")
SMALL = ["--num-beams", 1, "--batch-size", 2, "--limit-queue", 16, "--limit-body-bytes", 100_000]
SMALL += ["--limit-new-tokens", 4096]


@pytest.fixture(scope="module")
def client(serving, trained_run):
    with serving(trained_run, *SMALL) as client:
        yield client


@pytest.fixture(scope="module")
def texts(briefs):
    return [row["text"] for row in tiny.read_lines(briefs / "test.jsonl")]


@pytest.fixture(scope="module")
def model(trained_run):
    return Summarizer.load(trained_run)


@pytest.fixture(scope="module")
def greedy(model, texts):
    return model.summarize(texts, num_beams=1)


def metric(client, name, **labels):
    samples = (
        one for family in text_string_to_metric_families(client.get("metrics").text) for one in family.samples
    )
    return sum(one.value for one in samples if one.name == f"t5x_ru_{name}" and one.labels == labels)


def test_clients_at_once_each_get_their_own_summary_with_their_own_options(client, model, texts, greedy):
    assert client.get("health").json() == {"status": "ready"} and len(set(greedy)) > 4
    options = [{"max_new_tokens": 600}, {"max_new_tokens": 3}]
    asked = [{"texts": [text]} | options[index % 2] for index, text in enumerate(texts)]
    with ThreadPoolExecutor(8) as pool:
        found = [one.json() for one in pool.map(lambda body: client.post("summarize", json=body), asked)]
    short = model.summarize(texts, num_beams=1, max_new_tokens=3)
    assert [one["summaries"][0] for one in found] == [(greedy, short)[at % 2][at] for at in range(8)]
    assert [one["finished"][0] for one in found] == [True, False] * 4


def test_beams_candidates_blank_texts_and_marks(client, model, texts):
    options = {"num_beams": 2, "num_return_sequences": 2}
    found = client.post(
        "summarize", json={"texts": [texts[0], " ", texts[1] * 20], "marks": True} | options
    ).json()
    expected = model.candidates([texts[0], " ", texts[1] * 20], **options)
    assert [[one["text"] for one in own] for own in found["candidates"]] == [
        [one.text for one in own] for own in expected
    ]
    assert found["truncated"][1:] == [False, True]
    assert ["".join(text for _, text in spans) for spans in found["marks"]] == found["summaries"]


def test_a_stream_adds_up_to_the_summary(client, texts, greedy):
    with client.stream("POST", "summarize", json={"texts": texts[:2], "stream": True}) as response:
        *parts, last = (json.loads(line.removeprefix("data: ")) for line in response.iter_lines() if line)
    assert last["summaries"] == greedy[:2]
    assert ["".join(part["text"] for part in parts if part["index"] == index) for index in (0, 1)] == greedy[
        :2
    ]


def test_hugging_faces_client_works_unchanged(client, model, texts, greedy, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    theirs = InferenceClient(model=str(client.base_url), token="none")
    assert theirs.summarization(texts[0]).summary_text == greedy[0]
    short = theirs.summarization(texts[0], generate_parameters={"max_new_tokens": 3}).summary_text
    assert [short] == model.summarize(texts[:1], num_beams=1, max_new_tokens=3)


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"{", 400, "not valid JSON"),
        (b"[" * 90_000, 400, "not valid JSON"),
        (b'{"texts": ["a"], "top_k": 1' + b"0" * 400 + b"}", 400, "too large"),
        (b'{"texts": ["a"], "temperature": NaN}', 400, "temperature"),
        (b'{"texts": ["' + b"a" * 100_000 + b'"]}', 413, "100,000 bytes"),
        ([], 400, "JSON object"),
        ({"texts": "a"}, 400, "list of strings"),
        ({"texts": [1]}, 400, "must be a string"),
        ({"texts": ["a"] * 17}, 413, "16 texts"),
        ({"texts": ["a"], "num_beam": 2}, 400, "did you mean num_beams"),
        ({"texts": ["a"], "num_beams": 9}, 400, "at most 8"),
        ({"texts": ["a"], "max_new_tokens": 4097}, 400, "at most 4096"),
        ({"texts": ["a"], "max_input_tokens": 10**6}, 400, "at most 128"),
        ({"texts": ["a"], "bad_words_ids": [[5] * 9]}, 400, "at most 8"),
        ({"texts": ["a"], "length_normalization": []}, 400, "length_normalization"),
        ({"texts": ["a"], "num_beams": 2, "stream": True}, 400, "num_beams 1"),
        ({"texts": ["a"], "stream": "false"}, 400, "true or false"),
        ({"texts": ["a"], "prefix": "x\ud800"}, 400, "surrogate"),
        ({"texts": ["a"], "typical_p": 0.5}, 400, "not implemented"),
        ({"texts": ["a"], "self": 1}, 400, "no decoding option"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_refused_by_its_cause(client, body, status, cause):
    response = client.post("summarize", content=body if isinstance(body, bytes) else json.dumps(body))
    assert (response.status_code, cause in response.json()["error"]) == (status, True)


@pytest.mark.parametrize("headers", [{"Origin": "https://other.example"}, {"Host": "other.example:80"}])
def test_another_sites_page_cannot_call_it(client, headers):
    assert client.post("summarize", json={"texts": []}, headers=headers).status_code == 403


def test_a_dropped_file_is_read_as_its_text(client):
    page = "<html><body><p>Мост <b>открыт</b>.</p><script>alert(1)</script></body></html>"
    assert client.post("text?name=../a.html", content=page.encode()).json() == {"text": "Мост открыт."}
    broken = client.post("text?name=a.pdf", content=b"%PDF-")
    assert broken.status_code == 400 and "/tmp" not in broken.text


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_places_and_a_full_queue_says_so(client, texts, stream):
    before = metric(client, "documents_total", outcome="abandoned")
    body = json.dumps(
        {"texts": texts * 2, "min_new_tokens": 4096, "max_new_tokens": 4096, "stream": stream}
    ).encode()
    head = f"POST /summarize HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", client.base_url.port)) as connection:
        connection.sendall(head.encode() + body)
        while not metric(client, "queued_documents"):
            time.sleep(0.005)
        busy = client.post("summarize", json={"texts": ["a"]})
    assert (busy.status_code, busy.headers["Retry-After"]) == (503, "1")
    while metric(client, "queued_documents"):
        time.sleep(0.01)
    assert metric(client, "documents_total", outcome="abandoned") > before


def test_only_so_many_kinds_of_search_are_ever_compiled(model):
    batcher = Batcher(model.runner, model.options(), ServerLimits(128, 256, 8, kinds=2), 1)

    def submit(**options):
        batcher.submit([ServedJob([5, 1], DecodingOptions(**options), cancelled=True)])

    submit(do_sample=True)
    submit(do_sample=True, temperature=0.5, top_k=7, max_new_tokens=200, length_penalty=2)
    with pytest.raises(Refusal, match=r"its 2 kinds.*leave out .*no_repeat_ngram_size"):
        submit(no_repeat_ngram_size=5)
    batcher.close()


def test_another_host_needs_a_key(cli, monkeypatch):
    monkeypatch.delenv("T5X_RU_API_KEY", raising=False)
    assert "T5X_RU_API_KEY" in cli("serve", "--model", "none", "--host", "0.0.0.0", status=2).err


def test_a_key_is_required_and_sigterm_finishes_what_is_in_flight_and_logs_no_text(
    serving, trained_run, texts
):
    with serving(trained_run, *SMALL, T5X_RU_API_KEY="secret") as client:
        assert (
            client.post("summarize", json={"texts": []}).status_code
            == client.get("metrics").status_code
            == 401
        )
        client.headers["Authorization"] = "Bearer secret"
        body = {"texts": texts * 2, "min_new_tokens": 200, "max_new_tokens": 200, "stream": True}
        with client.stream("POST", "summarize", json=body) as response:
            client.child.send_signal(signal.SIGTERM)
            *parts, last = filter(None, response.iter_lines())
        summaries = json.loads(last.removeprefix("data: "))["summaries"]
        assert all(summaries) and summaries[:8] == summaries[8:] and len(parts) > len(summaries)
        assert (client.child.communicate(timeout=120), client.child.returncode) == (("", ""), 0)
