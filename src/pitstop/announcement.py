"""A worker tells its launcher where it listens."""

import socket
import threading
import time

ANNOUNCEMENT = "pitstop worker listening at "


def announce(host: str, port: int) -> None:
    """Tells the launcher, through the log, which port the OS gave this worker."""
    print(f"\n{ANNOUNCEMENT}http://{host}:{port}", flush=True)


def announce_when_listening(host: str, port: int) -> None:
    """For a server that is not ours, and that opens its port only when it is ready. Returns at once."""

    def watch() -> None:
        while True:  # the launcher holds the deadline
            with socket.socket() as probe:
                if probe.connect_ex((host, port)) == 0:
                    return announce(host, port)
            time.sleep(0.1)

    threading.Thread(target=watch, daemon=True).start()
