"""The server's routes. `docs/serving.md` describes them."""

import asyncio
import contextlib
import json
import re
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any

import prometheus_client as prometheus
from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect

from t5x_ru.errors import UserError, explain
from t5x_ru.io.readers.documents import document_text
from t5x_ru.serving.access import log_failure, require_access
from t5x_ru.serving.limits import Refusal
from t5x_ru.serving.service import Service, Work

_FILES = {"/": ("page.html", "text/html"), "/page.js": ("page.js", "text/javascript")}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; style-src 'unsafe-inline'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}
_CLIENT_LEFT = 499
_MOST_UPLOADS = 8  # files that are being read, or wait for that
_BODY_SECONDS = 60
_TRUNCATIONS = (None, True, False, "do_not_truncate", "longest_first", "only_first", "only_second")

Handler = Callable[[Request], Awaitable[Response]]


def make_app(service: Service, api_key: str | None, is_local: bool) -> FastAPI:
    async def no_route(request: Request, error: Any) -> Response:
        return _json({"error": error.detail}, error.status_code, error.headers)

    app = FastAPI(openapi_url=None, exception_handlers={404: no_route, 405: no_route})
    # PDFium is not thread-safe, and files must not take the threads that summaries need.
    file_reader, uploads = ThreadPoolExecutor(1), asyncio.Semaphore(_MOST_UPLOADS)

    def route(method: str, *paths: str, is_open: bool = False) -> Callable[[Handler], Handler]:
        """Adds a route that checks access, answers each refusal in JSON, and counts its responses."""

        def add(handler: Handler) -> Handler:
            async def guarded(request: Request) -> Response:
                try:
                    if not is_open:
                        require_access(request, api_key, is_local)
                    response = await handler(request)
                except ClientDisconnect:
                    response = Response(status_code=_CLIENT_LEFT)
                except (Refusal, UserError) as error:
                    status = error.status if isinstance(error, Refusal) else 400
                    response = _json(
                        {"error": str(error)[:500]}, status, {"Retry-After": "1"} if status == 503 else {}
                    )
                except Exception as error:  # uvicorn would log its message
                    log_failure("A request", error)
                    response = _json({"error": "The request failed; see the server's log."}, 500)
                service.responses.labels(response.status_code).inc()
                return response

            for path in paths:
                app.add_route(path, guarded, [method])
            return handler

        return add

    @route("GET", *_FILES, is_open=True)
    async def page(request: Request) -> Response:
        name, kind = _FILES["/page.js" if request.scope["path"].endswith(".js") else "/"]
        return Response(Path(__file__).with_name(name).read_bytes(), media_type=kind, headers=_HEADERS)

    @route("GET", "/health", is_open=True)
    async def health(request: Request) -> Response:
        return _json(
            {"status": "ready" if service.is_warm else "warming up"}, 200 if service.is_warm else 503
        )

    @route("GET", "/metrics")
    async def metrics(request: Request) -> Response:
        return Response(
            prometheus.generate_latest(service.registry), media_type=prometheus.CONTENT_TYPE_LATEST
        )

    @route("POST", "/summarize")
    async def summarize(request: Request) -> Response:
        service.require_capacity()
        options = await _read_object(request, service.limits.body_bytes)
        texts, streamed, with_marks = (
            options.pop("texts", None),
            options.pop("stream", False),
            options.pop("marks", False),
        )
        if not (isinstance(streamed, bool) and isinstance(with_marks, bool)):
            raise Refusal(400, "stream and marks must be true or false.")
        if streamed:
            events = _events(service, texts, options, with_marks)
            await anext(events)  # so that a refusal comes before the response starts
            return _EventStream(events, media_type="text/event-stream")
        async with service.accept(texts, options) as work:
            await _until_done(service, work, request)
        return _json(await asyncio.to_thread(service.answer, work, with_marks))

    @route("POST", "/", "/models/{name:path}")
    async def hugging_face(request: Request) -> Response:
        """Speaks the summarization protocol of Hugging Face's inference clients."""
        service.require_capacity()
        body = await _read_object(request, service.limits.body_bytes)
        texts, options = body.get("inputs"), _object(body.get("parameters") or {}, "parameters")
        if not isinstance(texts, str | list):
            raise Refusal(400, 'Give "inputs", a string or a list of strings.')
        options |= _object(options.pop("generate_parameters", None) or {}, "generate_parameters")
        truncation, _ = (options.pop(name, None) for name in ("truncation", "clean_up_tokenization_spaces"))
        if truncation not in _TRUNCATIONS:
            raise Refusal(400, f"truncation must be true, false or one of {', '.join(_TRUNCATIONS[3:])}.")
        texts, may_truncate = (
            [texts] if isinstance(texts, str) else texts,
            truncation not in ("do_not_truncate", False),
        )
        async with service.accept(texts, options, may_truncate=may_truncate) as work:
            await _until_done(service, work, request)
        answer = await asyncio.to_thread(service.answer, work)
        return _json([{"summary_text": one} for one in answer["summaries"]])

    @route("POST", "/text")
    async def text_of(request: Request) -> Response:
        """Reads a file that was dropped on the page, as `summarize` would."""
        if uploads.locked():
            raise Refusal(503, "The server is reading other files; try again soon.")
        async with uploads:
            content = await _read_body(request, most := service.limits.body_bytes)
            suffix = PurePosixPath(request.query_params.get("name", "")).suffix
            return _json(
                {"text": await asyncio.wrap_future(file_reader.submit(_text_of, content, suffix, most))}
            )

    return app


class _EventStream(StreamingResponse):
    async def __call__(self, *arguments: Any) -> None:
        """Closes the events however the response ends, so that a client that leaves frees its rows."""
        events: Any = self.body_iterator
        async with contextlib.aclosing(events):
            await super().__call__(*arguments)


async def _events(
    service: Service, texts: Any, options: dict[str, Any], with_marks: bool
) -> AsyncIterator[str]:
    """Yields "" once the request is accepted, then each summary's new text, and last the whole answer."""
    async with service.accept(texts, options, streamed=True) as work:
        yield ""
        sent = [""] * len(work.jobs)
        try:
            async for _ in service.changes(work):
                for index, text in enumerate(service.texts_so_far(work)):
                    if text != sent[index] and text.startswith(sent[index]):
                        yield _event({"index": index, "text": text[len(sent[index]) :]})
                        sent[index] = text
        except Refusal as error:
            yield _event({"error": str(error)})
        else:
            yield _event(await asyncio.to_thread(service.answer, work, with_marks))


async def _until_done(service: Service, work: Work, request: Request) -> None:
    async def finish() -> None:
        async for _ in service.changes(work):
            pass

    finishing, leaving = asyncio.create_task(finish()), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([finishing, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not finishing.done():
            raise ClientDisconnect
        finishing.result()
    finally:
        finishing.cancel()
        leaving.cancel()


async def _read_body(request: Request, most: int) -> bytes:
    body, too_large = bytearray(), Refusal(413, f"A request may have {most:,} bytes.")
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > most:
                    raise too_large
    except TimeoutError:
        raise Refusal(408, f"A request must arrive within {_BODY_SECONDS} seconds.") from None
    return bytes(body)


async def _read_object(request: Request, most: int) -> dict[str, Any]:
    body = await _read_body(request, most)
    try:
        return _object(json.loads(body, parse_int=_short_integer), "The body")
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"The body is not valid JSON ({error!s:.100}).") from None


def _short_integer(digits: str) -> int:
    if len(digits) > 18:
        raise ValueError("a number is too large")
    return int(digits)


def _object(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise Refusal(400, f"{name} must be a JSON object.")
    return value


def _text_of(content: bytes, suffix: str, most: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "document" + suffix * (suffix[1:].isalnum() and len(suffix) < 12))
        path.write_bytes(content)
        try:
            text = document_text(path, None)
        except (UserError, OSError) as error:
            message = str(explain(error)).replace(f"{folder}/", "")
            raise Refusal(400, re.sub(r";[^;]*--encoding.*", "; save it as UTF-8 text.", message)) from None
    if len(text) > most:
        raise Refusal(413, f"The document has over {most:,} characters.")
    return text


def _json(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    content = json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")
    return Response(content, status, _HEADERS | (headers or {}), "application/json")


def _event(value: dict[str, Any]) -> str:
    return f"data: {json.dumps(value)}\n\n"
