"""Media by URL: data: URLs, and the hosts that the operator lists."""

import binascii
import string
from collections.abc import Collection

import aiohttp
from yarl import URL

from voxmesh.core.limits import MAX_REQUEST_BYTES, check_size
from voxmesh.errors import InvalidInput

FETCH_SECONDS = 20
MAX_URL_CHARACTERS = 2**16
WHITESPACE = string.whitespace.encode()


def decode_base64(what: str, text: str) -> bytes:
    try:
        try:
            return binascii.a2b_base64(text, strict_mode=True)
        except ValueError:  # it may be wrapped in lines
            return binascii.a2b_base64(text.encode("ascii").translate(None, WHITESPACE), strict_mode=True)
    except ValueError:
        raise InvalidInput(f"{what} is not valid base64") from None


class MediaFetcher:
    """A fetcher serves one request, whose downloads share a size limit. A host without a port means the default one."""

    def __init__(self, hosts: Collection[str] = ()) -> None:
        self._hosts = {host.lower() for host in hosts}
        self._fetched_bytes = 0

    async def read(self, what: str, text: str) -> bytes:
        head, separator, data = text.partition(";base64,")
        if head.startswith("data:") and separator:
            return decode_base64(what, data)
        check_size(f"{what}, unless it is a base64 data: URL,", len(text), MAX_URL_CHARACTERS, "characters")
        try:
            url = URL(text)
            names = {f"{url.host_subcomponent}:{url.port}", url.host_port_subcomponent}
            if url.scheme not in ("http", "https") or not names & self._hosts:
                raise InvalidInput(f"{what} must be a base64 data: URL, or on a host that --media-hosts lists")
            return await self._download(what, url)
        except (ValueError, aiohttp.ClientError, TimeoutError) as error:
            raise InvalidInput(f"cannot fetch {what}: {type(error).__name__}") from None

    async def _download(self, what: str, url: URL) -> bytes:
        timeout = aiohttp.ClientTimeout(FETCH_SECONDS)
        body = bytearray()
        async with aiohttp.request("GET", url, allow_redirects=False, timeout=timeout) as response:
            if response.status != 200:
                raise InvalidInput(f"cannot fetch {what}: status {response.status}; redirects are not followed")
            async for chunk in response.content.iter_any():
                body += chunk
                self._fetched_bytes += len(chunk)
                check_size("the fetched media", self._fetched_bytes, MAX_REQUEST_BYTES, "bytes")
        return bytes(body)
