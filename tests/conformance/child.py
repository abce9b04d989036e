"""A child for --exec that answers from the reference, and misbehaves on Lion's first step."""

import sys
import time

from conformance.targets.process import ChildError, read_message
from conformance.targets.reference import ReferenceTarget
from refopt.records import cbor


def send(body):
    sys.stdout.buffer.write(len(body).to_bytes(4) + body)
    sys.stdout.buffer.flush()


def misbehave(manner, reply):
    if manner == "crash":
        sys.exit("out of cheese")
    if manner == "hang":
        time.sleep(60)
    if manner == "noise":
        print("debug: stepping", flush=True)
    replies = {
        "garbage": b"\xff\xff",
        "shape": cbor.encode(reply | {"parameters": {"w": reply["parameters"]["w"].T}}),
        "silent": cbor.encode({"status": "ok"}),
        "decline": cbor.encode({"status": "unsupported", "message": "not today"}),
        "markup": cbor.encode({"status": "error", "message": "[/b] <script>\x1b[2J"}),
        "overwrite": cbor.encode(reply | {"gradients": {"w": 0 * reply["gradients"]["w"]}}),
    }
    return replies.get(manner, cbor.encode(reply))


if __name__ == "__main__":
    try:
        read_message(sys.stdin.buffer)
        hello = {"name": "<i>child", "supports": {"Lion": ["float32", "betas", "set-state"]}}
        if sys.argv[1] == "overwrite":
            hello["declarations"] = {"Lion": {"overwrites_gradients": True}}
        send(cbor.encode(hello))
        while request := read_message(sys.stdin.buffer):
            assert "expected" not in request
            reply = ReferenceTarget().run(request) | {"status": "ok"}
            first = len(request["steps"]) == 1 and not request["state"]
            send(misbehave(sys.argv[1], reply) if first else cbor.encode(reply))
    except ChildError:
        pass
