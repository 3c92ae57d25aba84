"""The HTTP client. Its proxies and certificates are those of a given environment, not of this process."""

import functools
import ssl
from collections.abc import Mapping
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

import httpx2


def http_client(env: Mapping[str, str], timeout: float) -> httpx2.Client:
    return httpx2.Client(transport=_Transport(env), timeout=timeout, follow_redirects=True, trust_env=False)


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
