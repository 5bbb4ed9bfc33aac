"""An HTTP/1.1 server that behaves like a model: `python3 model.py PORT`."""

import asyncio
import contextlib
import re
import sys

TOKENS, BETWEEN_TOKENS = 40, 0.002
TOKEN = b'data: {"choices": [{"index": 0, "delta": {"content": "word"}}]}\n\n'


async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    head = await reader.readuntil(b"\r\n\r\n")
    length = re.search(rb"(?i)content-length: (\d+)", head)
    left = int(length[1]) if length else 0
    while left:
        left -= len(await reader.read(left) or await reader.readexactly(1))
    if b" /never " in head:
        await reader.read()
    elif b" /tokens " in head:
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n")
        for _ in range(TOKENS):
            await asyncio.sleep(BETWEEN_TOKENS)
            writer.write(b"%x\r\n%s\r\n" % (len(TOKEN), TOKEN))
        writer.write(b"0\r\n\r\n")
    else:
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\n{}")


async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            await answer(reader, writer)


async def main() -> None:
    server = await asyncio.start_server(serve, "127.0.0.1", int(sys.argv[1]), limit=1 << 20, backlog=1024)
    await server.serve_forever()


asyncio.run(main())
