"""The least that any trigger of this kind must ask of Airflow: it reads a connection, and logs lines."""

import asyncio

from airflow.sdk import BaseHook
from airflow.triggers.base import BaseTrigger

LINE = "step 100 | loss 2.12345 | lr 3.0e-04 | grad_norm 0.12345 | 1834 tokens/s/GPU"


class BareTrigger(BaseTrigger):
    def __init__(self, conn_id, lines, interval):
        super().__init__()
        self.conn_id, self.lines, self.interval = conn_id, lines, interval

    def serialize(self):
        arguments = {"conn_id": self.conn_id, "lines": self.lines, "interval": self.interval}
        return "bare_trigger.BareTrigger", arguments

    async def run(self):
        await asyncio.to_thread(BaseHook.get_connection, self.conn_id)
        self.log.info("It has read the connection.")
        while True:
            await asyncio.gather(asyncio.to_thread(self._say), asyncio.sleep(self.interval))
        yield

    def _say(self):
        for _ in range(self.lines):
            self.log.info("%s", LINE)
