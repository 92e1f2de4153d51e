"""Channels and queues when the kernel refuses their descriptors."""

import errno
import os
import socket

import pytest

import mpnb
from mpnb._os import datagrams, system
from mpnb._os.channel import Channel
from mpnb._os.handles import Handle


class NearlyFull(socket.socket):
    """XNU's `sosend` says EMSGSIZE when there is less room than the descriptors need."""

    refusals = 2

    def sendmsg(self, *args):
        self.refusals -= 1
        if self.refusals >= 0:
            raise OSError(errno.EMSGSIZE, os.strerror(errno.EMSGSIZE))
        return super().sendmsg(*args)


@pytest.mark.parametrize("blocking", [True, False])
def test_a_nearly_full_channel_on_macos_is_tried_again(blocking):
    near, far = socket.socketpair()
    with far, NearlyFull(fileno=near.detach()) as near:
        channel, file = Channel(near, blocking), Handle(system.memory_file(1))
        assert channel.send("hello", [file]) is blocking
        assert channel.is_stalled is not blocking
        while not channel.flush():
            pass
        assert Channel(far).receive() == [("hello", [file])] and not channel.is_stalled


def test_a_nearly_full_queue_on_macos_is_tried_again():
    class End(NearlyFull, datagrams.End):
        pass

    reader, writer = datagrams.pair()
    writer, file = End(writer.handle), Handle(system.memory_file(1))
    assert [writer.offer(b"x", [file]) for _ in range(3)] == [False, False, True]
    assert len(reader.take(True)[1]) == 1


def test_a_default_timeout_changes_no_socket():
    socket.setdefaulttimeout(0.01)
    try:
        near, far = socket.socketpair()
        with near, far:
            Channel(near), Channel(far, blocking=False)
            assert (near.gettimeout(), far.gettimeout()) == (None, 0)
        ends = *datagrams.pair(), *mpnb.Pipe()
        assert all(os.get_blocking(end.fileno()) for end in ends)
    finally:
        socket.setdefaulttimeout(None)
