"""Fuzz both frame decoders, and the server behind the C one, under the sanitizers."""

import random
import struct
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rtobs.codegen.c_printer import print_c
from rtobs.hil import frames
from rtobs.hil.board import TEMPLATES, load_board
from rtobs.hil.firmware import firmware_sources
from rtobs.hil.messages import HEADER, REPLY, Kind, Refusal
from support.boards import counter, needs
from support.host_c import STRICT

SANITIZED = ["gcc", "-std=c99", "-O1", *STRICT, "-fsanitize=address,undefined"]
SANITIZED += ["-fno-sanitize-recover=all"]
CAPACITY = 600
# Decodes its input, and sends each frame back; a damaged one becomes the lone byte 1.
ECHO = f"""
#include <stdio.h>
#include <string.h>
#include "rtobs_frame.h"
int main(void)
{{
    static uint8_t in[{CAPACITY} + RTOBS_CRC_BYTES], out[RTOBS_ENCODED({CAPACITY})];
    rtobs_decoder decoder = {{in, sizeof in, 0, 0, 0, 0, 0}};
    for (int byte; (byte = getchar()) != EOF;) {{
        const rtobs_frame_result result = rtobs_frame_decode(&decoder, (uint8_t)byte);
        if (result == RTOBS_FRAME_READY) {{
            memcpy(out + RTOBS_HEADROOM({CAPACITY}), in, decoder.length);
            const size_t n = rtobs_frame_encode(out, RTOBS_HEADROOM({CAPACITY}), decoder.length);
            fwrite(out, 1, n, stdout);
        }} else if (result == RTOBS_FRAME_DAMAGED) {{
            fwrite("\\1", 1, 2, stdout);
        }}
    }}
    return 0;
}}
"""


def through(executable, stream):
    done = subprocess.run([executable], input=stream, capture_output=True, timeout=60)
    assert done.returncode == 0, done.stderr.decode()
    return frames.Decoder().feed(done.stdout)


def test_the_wire_format_is_cobs_of_the_content_and_its_crc32():
    assert frames.encode(b"123456789") == b"\0\x0e123456789" + struct.pack("<I", 0xCBF43926) + b"\0"


@given(st.lists(st.tuples(st.binary(max_size=40), st.binary(max_size=600))), st.integers(1, 300))
def test_frames_are_found_among_garbage_in_any_fragments(pairs, size):
    stream = b"".join(garbage + frames.encode(content) for garbage, content in pairs)
    decoder = frames.Decoder()
    found = [f for at in range(0, len(stream), size) for f in decoder.feed(stream[at : at + size])]
    assert [f for f in found if f] == [content for _, content in pairs if content]


def test_no_flipped_bit_gets_through():
    content = bytes(range(256)) + b"\0\0"
    frame = frames.encode(content)
    for bit in range(8 * len(frame)):
        spoilt = bytearray(frame)
        spoilt[bit // 8] ^= 1 << bit % 8
        assert set(frames.Decoder().feed(bytes(spoilt) + b"\0")) <= {None, content}


def test_endless_garbage_takes_bounded_memory():
    decoder = frames.Decoder()
    for _ in range(40):
        decoder.feed(b"x" * 2**17)
    assert len(decoder.partial) <= frames.LONGEST
    assert decoder.feed(frames.encode(b"next")) == [None, b"next"]


@needs("gcc")
def test_the_c_codec_agrees_with_the_python_one_on_mangled_streams(tmp_path):
    (tmp_path / "echo.c").write_text(ECHO)
    server = TEMPLATES / "server"
    sources = [tmp_path / "echo.c", server / "rtobs_frame.c"]
    subprocess.run([*SANITIZED, f"-I{server}", *sources, "-o", tmp_path / "echo"], check=True)
    rng, stream = random.Random(0), bytearray()
    for length in [*range(CAPACITY + 20)] * 12:
        content = rng.choice([rng.randbytes(length), b"\xff" * length, bytes(length)])
        frame = bytearray(frames.encode(content))
        for _ in range(rng.choice([0, 0, 1, 3])):
            at = rng.randrange(len(frame))
            frame[at : at + rng.randrange(3)] = rng.randbytes(rng.randrange(3))
        stream += frame
    expected = [
        None if content is None or len(content) > CAPACITY else content
        for content in frames.Decoder().feed(bytes(stream))
    ]
    assert 1000 < expected.count(None) < len(expected) - 1000
    assert through(tmp_path / "echo", bytes(stream)) == expected


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, program = tmp_path_factory.mktemp("server"), counter()
    files = firmware_sources(program, print_c(program), load_board("host"))
    for name, text in files.items():
        (folder / name).write_text(text)
    sources = [name for name in files if name.endswith(".c")]
    subprocess.run([*SANITIZED, *sources, "-o", "server"], cwd=folder, check=True)
    return folder / "server"


def request(kind, number, body=b""):
    return frames.encode(HEADER.pack(kind, number % 2**16) + body)


@needs("gcc")
def test_the_server_survives_well_framed_nonsense(server):
    rng, stream = random.Random(1), b""
    for token in range(1, 4000):
        rows, count = rng.choice([0, 1, 2, 150, 255]), rng.choice([0, 1, 2, 255])
        functions = bytes(
            rng.choice([0, 1, 1, 1, 1, 1, 2, 255][: rng.choice([2, 8])]) for _ in range(count)
        )
        size = min(8 * rows * functions.count(1) + rng.choice([0, 0, 0, 1]), 4200)
        body = (bytes([rows, count]) + functions + rng.randbytes(size))[
            : rng.choice([1, 9, 9999, 9999])
        ]
        stream += request(Kind.HELLO, 0, struct.pack("<I", token))
        stream += request(
            rng.choice([2, 2, 2, rng.randrange(256)]), rng.choice([1, 1, 1, 0, -1]), body
        )
    replies = through(server, stream)
    assert None not in replies
    kinds = [reply[0] ^ REPLY for reply in replies]
    assert kinds.count(Kind.HELLO) >= 3999 and kinds.count(Kind.RUN) > 100
    assert kinds.count(Kind.REFUSED) > 100


@needs("gcc")
def test_repeated_and_early_requests_run_nothing(server):
    hello, step = request(Kind.HELLO, 7, b"abcd"), b"\1\1\1" + bytes(8)
    run = {number: request(Kind.RUN, number, step) for number in range(8, 12)}
    stream = [
        run[8],
        hello,
        run[8],
        run[10],
        run[9],
        hello,
        run[8],
        run[9],
        run[10],
        run[8],
        run[11],
    ]
    refusal, *replies = through(server, b"".join(stream))
    assert refusal[3] == Refusal.NO_SESSION
    counts = [struct.unpack_from("<f", r, 3)[0] for r in replies if r[0] == Kind.RUN | REPLY]
    assert counts == [1, 2, 1, 2, 3, 4]
