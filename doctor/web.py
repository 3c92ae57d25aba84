"""The HTTP client, with a given environment's proxies and certificates, and limits on each reply's time and size."""

import contextlib
import functools
import ssl
import time
from collections.abc import Mapping
from concurrent import futures
from dataclasses import dataclass
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

import httpx2

from doctor.threads import started

MAX_REDIRECTS = 10
ERROR_BODY_BYTES = 64 << 10
SLOWEST_BYTES_PER_SECOND = 16 << 10
PASSING_ERRORS = (httpx2.ReadError, httpx2.WriteError, httpx2.RemoteProtocolError)


@dataclass(frozen=True)
class Allowance:
    """What a whole exchange may take, with its redirects."""

    seconds: float
    most_bytes: int
    extra_seconds: float = 0.0  # earned by the bytes that arrive, so that a slow link is waited for and a trickle not


@dataclass(frozen=True)
class Reply:
    url: httpx2.URL  # the one that answered, after any redirects
    status: int
    headers: httpx2.Headers
    body: bytes
    is_too_long: bool  # the body is then only its start

    @property
    def is_success(self) -> bool:
        return httpx2.codes.is_success(self.status)


class NoReply(Exception):
    """The lack of a whole reply from `url`, which may be the target of a redirect."""

    def __init__(self, url: httpx2.URL, reason: str, *, timed_out: bool = False, may_pass: bool = False) -> None:
        super().__init__(reason)
        self.url, self.timed_out, self.may_pass = url, timed_out, may_pass or timed_out


def http_client(env: Mapping[str, str]) -> httpx2.Client:
    return httpx2.Client(transport=_Transport(env), trust_env=False)


def origin(url: httpx2.URL) -> str:
    """Leaves out the login and the query, which may be signed."""
    return f"{url.scheme}://{url.netloc.decode()}"


def exchange(client: httpx2.Client, request: httpx2.Request, allowance: Allowance) -> Reply:
    """Sends a request, follows its redirects and reads the reply. Raises NoReply."""
    return _Exchange(client, request, allowance).reply()


class _Exchange:
    """Runs in a thread, since a socket's own limit starts anew with each byte, and does not cover a name look-up."""

    def __init__(self, client: httpx2.Client, request: httpx2.Request, allowance: Allowance) -> None:
        request.extensions["timeout"] = httpx2.Timeout(allowance.seconds).as_dict()
        self._client, self._request, self._allowance = client, request, allowance
        self._start, self._received = time.monotonic(), 0

    def reply(self) -> Reply:
        outcome = started(self._follow)
        while not outcome.done() and (left := self._seconds_left()) > 0:
            futures.wait([outcome], left)
        try:
            return outcome.result(0)
        except (futures.TimeoutError, httpx2.TimeoutException) as error:
            reason = f"no answer in {self._allowance.seconds:g} s"
            raise NoReply(self._request.url, reason, timed_out=True) from error
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError, ValueError, ImportError) as error:  # the last for SOCKS
            reason = str(error) or type(error).__name__
            raise NoReply(self._request.url, reason, may_pass=isinstance(error, PASSING_ERRORS)) from error

    def _seconds_left(self) -> float:
        earned = min(self._received / SLOWEST_BYTES_PER_SECOND, self._allowance.extra_seconds)
        return self._start + self._allowance.seconds + earned - time.monotonic()

    def _follow(self) -> Reply:
        """Follows redirects itself, because the library would read the body of each without a limit."""
        for _ in range(MAX_REDIRECTS + 1):
            with contextlib.closing(self._client.send(self._request, stream=True)) as response:
                reply = self._read(response)
            if not response.has_redirect_location:
                return reply
            if response.next_request is None:
                raise NoReply(reply.url, "it redirects to a malformed address")
            self._request = response.next_request
        raise NoReply(self._request.url, f"it redirects more than {MAX_REDIRECTS} times")

    def _read(self, response: httpx2.Response) -> Reply:
        limit, body = self._allowance.most_bytes if response.is_success else ERROR_BODY_BYTES, bytearray()
        try:
            for chunk in response.iter_bytes():
                body += chunk
                self._received = len(body) if response.is_success else 0
                if self._seconds_left() <= 0:
                    raise futures.TimeoutError  # nobody waits for it any more
                if len(body) > limit:
                    break
        except (*PASSING_ERRORS, httpx2.DecodingError):
            if response.is_success:  # otherwise its status says enough
                raise
        return Reply(response.url, response.status_code, response.headers, bytes(body[:limit]), len(body) > limit)


class _Transport(httpx2.BaseTransport):
    """Chooses the proxy for each request, since a redirect may lead to a host that needs another."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self._env = env
        self._by_proxy: dict[str | None, httpx2.HTTPTransport] = {}

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        proxy = self._proxy_for(request.url)
        if proxy not in self._by_proxy:
            unlimited = httpx2.Limits(max_connections=None)
            self._by_proxy[proxy] = httpx2.HTTPTransport(self._trust, proxy=proxy, limits=unlimited, trust_env=False)
        return self._by_proxy[proxy].handle_request(request)

    def close(self) -> None:
        for transport in self._by_proxy.values():
            transport.close()

    def _setting(self, name: str) -> str | None:
        return self._env.get(name, self._env.get(name.upper())) or None

    def _proxy_for(self, url: httpx2.URL) -> str | None:
        proxy = self._setting(f"{url.scheme}_proxy") or self._setting("all_proxy")
        if not proxy or proxy_bypass_environment(url.netloc.decode(), {"no": self._setting("no_proxy") or ""}):
            return None
        return proxy if "://" in proxy else f"http://{proxy}"

    @functools.cached_property
    def _trust(self) -> ssl.SSLContext | bool:
        file, folder = self._env.get("SSL_CERT_FILE") or None, self._env.get("SSL_CERT_DIR") or None
        return ssl.create_default_context(cafile=file, capath=folder) if file or folder else True
