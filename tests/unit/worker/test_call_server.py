import asyncio

from sandlot_worker.sandboxes import call_server


async def test_the_oldest_connection_that_says_nothing_gives_way(monkeypatch):
    monkeypatch.setattr(call_server, "MAX_UNOPENED", 3)
    monkeypatch.setattr(call_server, "_OPENING_TIMEOUT_S", 600)
    serve = call_server.CallServer(None, None, None, None, bytes(32)).serve
    server = await asyncio.start_server(serve, "127.0.0.1", 0)
    clients = [await asyncio.open_connection(*server.sockets[0].getsockname()) for _ in range(4)]
    assert await asyncio.wait_for(clients[0][0].read(), 60) == b""
    assert not any(reader.at_eof() for reader, _ in clients[1:])
    server.close()
    for _, writer in clients:
        writer.close()
