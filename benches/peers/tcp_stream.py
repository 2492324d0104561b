"""A plain TCP stream in both directions at once, between the two processes of a job.

    sirtaki run -H host0:1,host1:1 -- python3 tcp_stream.py host0 BYTES ROUNDS

Prints "BYTES<TAB>microseconds": the median time that BYTES take to arrive, in the slower direction.
"""

import os
import socket
import statistics
import struct
import sys
import threading
import time

PORT = 5201


def connect(first_host: str, is_first: bool) -> socket.socket:
    if is_first:
        return socket.create_server((first_host, PORT)).accept()[0]
    while True:
        try:
            return socket.create_connection((first_host, PORT))
        except ConnectionRefusedError:
            time.sleep(0.05)


def main() -> None:
    is_first, size, rounds = os.environ["SIRTAKI_RANK"] == "0", int(sys.argv[2]), int(sys.argv[3])
    link, block, arrivals = connect(sys.argv[1], is_first), bytearray(size), []

    def send() -> None:
        zeros = bytes(size)
        for _ in range(1 + rounds):
            link.sendall(zeros)

    sender = threading.Thread(target=send, daemon=True)
    sender.start()
    # The first block warms the connection up, and its arrival starts the clock.
    for _ in range(1 + rounds):
        if link.recv_into(block, size, socket.MSG_WAITALL) < size:
            sys.exit("the stream ended early")
        arrivals.append(time.perf_counter())
    sender.join()
    seconds = statistics.median(end - start for start, end in zip(arrivals, arrivals[1:]))
    if is_first:
        (theirs,) = struct.unpack("d", link.recv(8, socket.MSG_WAITALL))
        print(f"{size}\t{max(seconds, theirs) * 1e6:.2f}")
    else:
        link.sendall(struct.pack("d", seconds))


if __name__ == "__main__":
    main()
