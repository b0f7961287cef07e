"""A TCP proxy on loopback that adds round-trip time, and counts what clients send. It caps no bandwidth."""

import asyncio
import threading
from contextlib import suppress

from harness.machine import LOOPBACK, free_port


class Distance:
    def __init__(self, target_port, round_trip):
        self.port = free_port()
        self.bytes_sent = 0
        self._target_port, self._round_trip = target_port, round_trip
        self._loop = asyncio.new_event_loop()
        self._loop.run_until_complete(asyncio.start_server(self._connect, LOOPBACK, self.port))
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    async def _connect(self, from_client, to_client):
        # A server learns of a connection from the third packet of TCP's handshake.
        await asyncio.sleep(1.5 * self._round_trip)
        from_server, to_server = await asyncio.open_connection(LOOPBACK, self._target_port)
        await asyncio.gather(
            self._carry(from_client, to_server, is_counted=True),
            self._carry(from_server, to_client, is_counted=False),
        )
        to_client.close()
        to_server.close()

    async def _carry(self, reader, writer, is_counted):
        under_way = asyncio.Queue()
        delivery = asyncio.create_task(self._deliver(under_way, writer))
        with suppress(ConnectionError):
            while data := await reader.read(1 << 20):
                self.bytes_sent += len(data) if is_counted else 0
                under_way.put_nowait((self._loop.time() + self._round_trip / 2, data))
        under_way.put_nowait(None)
        await delivery

    async def _deliver(self, under_way, writer):
        with suppress(OSError):
            while packet := await under_way.get():
                due, data = packet
                await asyncio.sleep(due - self._loop.time())
                writer.write(data)
                await writer.drain()
            writer.write_eof()
