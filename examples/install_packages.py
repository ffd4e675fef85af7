#!/usr/bin/env python3
"""Installs Python packages in a sandbox that can reach only their index, and says what it tried to reach.

install_packages.py --index-url https://packages.example.com/simple --allow files.example.com widget
"""

import argparse
import sys
from pathlib import Path
from urllib.parse import urlsplit

from embercell import DoneEvent, Embercell, OutputEvent, Task


def install(client: Embercell, arguments: argparse.Namespace) -> Task:
    allow = [urlsplit(arguments.index_url).netloc, *arguments.allow]
    task = client.tasks.submit(
        ["pip", "install", "--disable-pip-version-check", "--index-url", arguments.index_url, *arguments.packages],
        egress={"allow": allow},
        files={"ca.pem": arguments.ca_file} if arguments.ca_file else None,
        env={"PIP_CERT": "ca.pem"} if arguments.ca_file else None,
    )
    for event in client.tasks.events(task):
        if isinstance(event, OutputEvent):
            print(event.text, end="", file=sys.stderr)
        elif isinstance(event, DoneEvent):
            task = event.task
    return task


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--index-url", required=True)
    parser.add_argument("--allow", action="append", default=[], help="another host, such as the one with the files")
    parser.add_argument("--ca-file", type=Path, help="the authority of a private index")
    parser.add_argument("packages", nargs="+")
    arguments = parser.parse_args()

    with Embercell() as client:
        task = install(client, arguments)
    for reached in task.egress.allowed:
        print(f"reached {reached.host}:{reached.port}")
    for denied in task.egress.denied:
        print(f"denied {denied.host}: {denied.reason}")
    print(task.state)
    return 0 if task.state == "succeeded" else 1


if __name__ == "__main__":
    sys.exit(main())
