import asyncio

from starlette.responses import StreamingResponse

from xpos_hf.serve.gate import Gate


def test_a_stream_that_has_more_to_say_sends_nothing_after_the_last_event():
    async def words():
        while True:
            yield "word"
            await asyncio.sleep(0)

    async def request():
        gate, sent, received = Gate(StreamingResponse(words()), 100, None, "localhost"), [], asyncio.Queue()
        received.put_nowait({"type": "http.request"})

        async def send(message):
            sent.append(message)
            if len(sent) == 3:
                gate.stopping.set()

        await gate({"type": "http", "headers": [], "path": "/"}, received.get, send)
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)
        return [message["body"] for message in sent[1:]]

    *before, last = asyncio.run(request())
    assert set(before) == {b"word"}
    assert b"The server is stopping" in last
