"""An MCP server with a tool that works and one that fails. Its argument is its port."""

import sys
import time

from mcp.server import MCPServer

server = MCPServer("weather")


@server.tool()
def forecast(city: str) -> str:
    time.sleep(0.2)
    return f"Rain in {city}"


@server.tool()
def broken(city: str) -> str:
    raise ValueError(f"no station in {city}")


server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
