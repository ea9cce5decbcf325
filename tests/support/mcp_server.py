"""An MCP server whose state is a count. Given a port, it serves HTTP with a count for each session."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import anyio
from mcp.server.mcpserver import Context, Image, MCPServer

server, totals = MCPServer("counter", log_level="ERROR"), Counter()


@server.tool()
def count(by: int, context: Context) -> int:
    """Adds to the count, and returns it."""
    request = context.request_context.request
    totals[session := request and request.headers["mcp-session-id"]] += by
    return totals[session]


@server.tool()
def look() -> str:
    """Starts a daemon, and says who and where the server is."""
    daemon = subprocess.Popen(["sleep", "300"], start_new_session=True, stdin=subprocess.DEVNULL)
    return f"{os.getpid()} {daemon.pid} {Path.cwd()} {os.environ.get('PITSTOP_TOKEN')} {os.environ.get('COLOUR')}"


@server.tool()
async def misbehave(how: str):
    if how == "crash":
        print("out of luck", file=sys.stderr, flush=True)
        os._exit(3)
    if how == "hang":
        await anyio.sleep(300)
    picture = Image(data=b"x", format="png")
    return picture if how == "image" else ["A cat.", picture]


if __name__ == "__main__":
    if sys.argv[1:]:
        server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
    else:
        server.run()
