import psutil

from daskgen.engine.resources import get_current_workers, use_scheduler


def list_listening_addresses():
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    sockets = (c for p in processes if p.status() != "zombie" for c in p.net_connections("tcp"))
    return {c.laddr for c in sockets if c.status == "LISTEN"}


def test_process_scheduler_listens_only_on_loopback():
    initial_addresses = list_listening_addresses()
    with use_scheduler("processes", 1, "4GB"):
        assert get_current_workers().n_processes == 1
        new_addresses = list_listening_addresses() - initial_addresses
    assert len(new_addresses) >= 3  # the scheduler, the nanny and the worker
    assert {address.ip for address in new_addresses} == {"127.0.0.1"}
