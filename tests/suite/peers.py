"""Real gRPC and WebSocket peers for protocols.rs. The first argument names one."""
import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import websockets


def grpc_server(port):
    def echo(request, context):
        context.set_trailing_metadata([("trailer", "kept")])
        return request

    handlers = {
        "Echo": grpc.unary_unary_rpc_method_handler(echo),
        "Stream": grpc.stream_stream_rpc_method_handler(lambda requests, context: (echo(each, context) for each in requests)),
        "Missing": grpc.unary_unary_rpc_method_handler(lambda _, context: context.abort(grpc.StatusCode.NOT_FOUND, "no")),
    }
    server = grpc.server(ThreadPoolExecutor(2), [grpc.method_handlers_generic_handler("test", handlers)])
    server.add_insecure_port(f"127.0.0.1:{port}")
    server.start()
    server.wait_for_termination(300)


def grpc_client(address, tenant, *methods):
    channel = grpc.insecure_channel(address, [("grpc.enable_retries", 0), ("grpc.enable_http_proxy", 0)])
    for method in methods:
        requests = iter([b"x"] * (3 if method == "Stream" else 1))
        call = channel.stream_stream(f"/test/{method}")(requests, 20, [("authorization", f"Bearer key-{tenant}")])
        try:
            count, remaining = len(list(call)), dict(call.initial_metadata())["x-ratelimit-remaining"]
            print("OK", count, f"trailer={dict(call.trailing_metadata())['trailer']} remaining={remaining}")
        except grpc.RpcError as error:
            print(error.code().name, f"pushback={dict(error.trailing_metadata()).get('grpc-retry-pushback-ms')}")


async def websocket_server(port):
    async def echo(socket):
        async for message in socket:
            await socket.send(message)

    async with websockets.serve(echo, "127.0.0.1", int(port)):
        await asyncio.sleep(300)


async def websocket_client(address):
    async with websockets.connect(f"ws://{address}/", extra_headers={"X-Api-Key": "key-a"}) as socket:
        echoed = 0
        for size in range(20):
            await socket.send("x" * 2**size)
            echoed += await socket.recv() == "x" * 2**size
        print(f"echoed {echoed}, remaining {socket.response_headers['x-ratelimit-remaining']}")


result = globals()[sys.argv[1].replace("-", "_")](*sys.argv[2:])
if result:
    asyncio.run(result)
