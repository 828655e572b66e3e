"""A gRPC server and a client, each run as a program. Their messages are plain bytes.

The client evaluates each line that it is asked, and prints the result.
"""

import functools
import queue
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

PATIENCE_S = 120
OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]


def serve(chain_and_key, tls_port, plain_port):
    cancelled = threading.Event()

    def unary(request, context):
        metadata = dict(context.invocation_metadata())
        context.set_trailing_metadata([("seen-key", metadata.get("x-key", "none"))])
        return request

    def fail(_, context):
        context.abort(grpc.StatusCode.NOT_FOUND, "no such thing")

    def hang(_, context):
        context.add_callback(cancelled.set)
        yield b"begun"
        cancelled.wait(PATIENCE_S)

    methods = {
        "Unary": grpc.unary_unary_rpc_method_handler(unary),
        "Fail": grpc.unary_unary_rpc_method_handler(fail),
        "Sum": grpc.stream_unary_rpc_method_handler(lambda all, _: b"%d" % sum(map(len, all))),
        "Repeat": grpc.unary_stream_rpc_method_handler(lambda one, _: (one for _ in range(200))),
        "Chat": grpc.stream_stream_rpc_method_handler(lambda all, _: all),
        "Hang": grpc.unary_stream_rpc_method_handler(hang),
        "WasCancelled": grpc.unary_unary_rpc_method_handler(
            lambda *_: b"%r" % cancelled.wait(PATIENCE_S)
        ),
    }
    handler = grpc.method_handlers_generic_handler("Test", methods)
    server = grpc.server(ThreadPoolExecutor(8), [handler], options=OPTIONS)
    pem = Path(chain_and_key).read_bytes()
    server.add_secure_port(f"0.0.0.0:{tls_port}", grpc.ssl_server_credentials([(pem, pem)]))
    server.add_insecure_port(f"0.0.0.0:{plain_port}")
    server.start()
    print("ready", flush=True)
    sys.stdin.read()


class Channel:
    def __init__(self, address, port, name, roots=None, authority=None):
        target = f"ipv4:{address}:{port}"
        options = [*OPTIONS, ("grpc.default_authority", authority or f"{name}:{port}")]
        if roots:
            credentials = grpc.ssl_channel_credentials(Path(roots).read_bytes())
            options.append(("grpc.ssl_target_name_override", name))
            self._channel = grpc.secure_channel(target, credentials, options)
        else:
            self._channel = grpc.insecure_channel(target, options)

    def _method(self, kind, name):
        method = getattr(self._channel, kind)(f"/Test/{name}")
        return lambda request: method(request, timeout=PATIENCE_S)

    def call(self, name="Unary", request=b"hi"):
        return self._method("unary_unary", name)(request)

    def trailers(self):
        method = self._channel.unary_unary("/Test/Unary")
        _, call = method.with_call(b"", PATIENCE_S, [("x-key", "mine")])
        return dict(call.trailing_metadata())

    def large(self):
        message = bytes(range(256)) * 4096 * 24
        return self.call(request=message) == message

    def upload(self):
        return self._method("stream_unary", "Sum")(bytes(50_000) for _ in range(200))

    def download(self):
        return sum(map(len, self._method("unary_stream", "Repeat")(bytes(50_000))))

    def chat(self):
        """Each message waits for the answer to the last, and other calls run meanwhile."""
        outbox = queue.Queue()
        answers, heard = self._method("stream_stream", "Chat")(iter(outbox.get, None)), []
        for text in (b"a", b"b", b"c"):
            outbox.put(text)
            heard.append(next(answers) + self.call())
        outbox.put(None)
        return heard + list(answers)

    def many(self):
        method = self._channel.unary_unary("/Test/Unary")
        calls = [method.future(b"%d" % number, PATIENCE_S) for number in range(400)]
        return [int(call.result()) for call in calls] == list(range(400))

    def cancel(self):
        call = self._method("unary_stream", "Hang")(b"")
        next(call)
        call.cancel()
        return self.call("WasCancelled")

    def beside_an_unread_stream(self):
        unread = self._method("unary_stream", "Repeat")(bytes(200_000))
        next(unread)
        return self.download(), sum(map(len, unread))


def ask():
    names = {"channel": functools.cache(Channel)}
    for line in sys.stdin:
        try:
            result = eval(line, names)
        except grpc.RpcError as error:
            result = f"{error.code().name}: {error.details()}"
        print(result, flush=True)


if __name__ == "__main__":
    {"serve": serve, "ask": ask}[sys.argv[1]](*sys.argv[2:])
