"""A cluster client that writes the exposed ports and Numba cache directories to a JSON file."""

import json
import os
import sys
from pathlib import Path

import psutil
from distributed import Client


def list_exposed_ports():
    listening = (c.laddr for c in psutil.net_connections("tcp") if c.status == "LISTEN")
    return [address.port for address in listening if not address.ip.startswith("127.")]


if __name__ == "__main__":
    with Client() as client:
        workers = client.scheduler_info()["workers"]
        addresses = [client.scheduler.address, *workers, *(w["nanny"] for w in workers.values())]
        survey = {
            "exposed": sorted(
                set(list_exposed_ports()).union(*client.run(list_exposed_ports).values())
            ),
            "tls": sorted({int(a.split(":")[-1]) for a in addresses if a.startswith("tls://")}),
            "caches": list(client.run(lambda: os.environ.get("NUMBA_CACHE_DIR")).values()),
        }
    Path(sys.argv[1]).write_text(json.dumps(survey))
