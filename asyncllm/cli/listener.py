"""The socket and the TLS settings of `asyncllm serve`. Both come before the model, so errors show at once."""

import resource
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from asyncllm.types.errors import StartupError

OPEN_FILES = 65536


@contextmanager
def bind(host: str, port: int) -> Iterator[socket.socket]:
    """Reserves the port while the model loads. Clients are refused until `listen` is called."""
    if not host:  # the system would take an empty host to mean every interface
        raise StartupError("--host is empty: give an address, or leave the flag out")
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # accepted connections inherit this
        with _address_errors(host, port):
            listener.bind((host, port))
        yield listener


def listen(listener: socket.socket) -> str:
    """Starts to accept connections, and returns the address as HOST:PORT for use in a URL."""
    allow_many_connections()
    host, port = listener.getsockname()[:2]
    with _address_errors(host, port):
        listener.listen()
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def allow_many_connections() -> None:
    """Raises the limit on open files, which most systems start at 1,024. Each connection takes one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def tls_context(certfile: str | None, keyfile: str | None, ca_certs: str | None, reqs: int) -> ssl.SSLContext | None:
    if certfile is None:
        if keyfile is not None or ca_certs is not None or reqs:
            raise StartupError("the other --ssl flags need --ssl-certfile")
        return None
    if reqs and ca_certs is None:
        raise StartupError("--ssl-cert-reqs needs --ssl-ca-certs, to check clients against")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.VerifyMode(reqs)
    with _file_errors(f"--ssl-certfile {certfile} with the unencrypted key in {keyfile or certfile}"):
        context.load_cert_chain(certfile, keyfile, password="")  # with None, an encrypted key would prompt
    if ca_certs is not None:
        with _file_errors(f"--ssl-ca-certs {ca_certs}"):
            context.load_verify_locations(ca_certs)
    return context


@contextmanager
def _file_errors(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StartupError(f"Can't use {what}: {error.strerror}") from error


@contextmanager
def _address_errors(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StartupError(f"Can't listen on {host}:{port}: {error.strerror}. Pick another --host or --port") from error
