"""Where a call's UDP packets may come from and go to.

The gateway never sends first. It drops the candidates of an offer, which could name any host or make it ask the local
network for an mDNS name. It learns the client's address from the client's own connectivity check, which is signed with
the password in the answer (a peer-reflexive candidate), and sends media there only once that address has answered a
check in turn.
"""

import ipaddress
from contextlib import suppress
from typing import Any

from aioice.ice import get_host_addresses
from aiortc import RTCIceTransport
from aiortc.sdp import SessionDescription

from voxmesh.errors import InvalidInput

CANDIDATE_LINES = ("a=candidate", "a=end-of-candidates")
MAX_REMOTE_ADDRESSES = 16


def checked_offer(sdp: str) -> str:
    """Return the offer without its candidates, or refuse it."""
    sdp = "".join(f"{line}\r\n" for line in sdp.splitlines() if not line.startswith(CANDIDATE_LINES))
    offer = SessionDescription.parse(sdp)
    if sorted(media.kind for media in offer.media) not in (["application", "audio"], ["application"], ["audio"]):
        raise InvalidInput("sdp: the offer must hold one audio track, a data channel or both, and no video")
    mids = sorted(media.rtp.muxId for media in offer.media)
    bundles = [sorted(map(str, group.items)) for group in offer.group if group.semantic == "BUNDLE"]
    if bundles != [mids] and (bundles or len(mids) > 1):
        raise InvalidInput("sdp: the offer's media must all be in one BUNDLE group")
    if any(media.ice and media.ice.iceLite for media in offer.media):
        raise InvalidInput("sdp: the client must send the first connectivity check, so it cannot be ice-lite")
    assert not any(media.ice_candidates for media in offer.media)
    return sdp


def local_addresses(host: str, request_address: str) -> list[str]:
    """Return the addresses for a call's sockets. The gateway listens on `host`, and got the offer at the other."""
    with suppress(ValueError):  # the host is a name
        if (address := ipaddress.ip_address(host)).is_unspecified:  # a proxy may have sent the offer to another address
            others = get_host_addresses(use_ipv4=address.version == 4, use_ipv6=address.version == 6)
            return list(dict.fromkeys([request_address, *others]))
    return [request_address]


def restrict(transport: RTCIceTransport, addresses: list[str]) -> None:
    """Bind only to `addresses`, and check only a few remote ones. aiortc has no option for either."""
    connection: Any = transport._connection
    gather, check_incoming = connection.get_component_candidates, connection.check_incoming
    remote_addresses: set[tuple[str, int]] = set()

    def check_if_allowed(message: object, address: tuple[str, int], protocol: object) -> None:
        # A source address can be forged, and each new one is sent a check several times.
        if len(remote_addresses) < MAX_REMOTE_ADDRESSES:
            remote_addresses.add(address)
        if address in remote_addresses:
            check_incoming(message, address, protocol)

    connection.get_component_candidates = lambda component, **_: gather(component, addresses)
    connection.check_incoming = check_if_allowed
