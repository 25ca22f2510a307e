"""Runs inside LiteLLM, and writes to a file the rows that LiteLLM makes for its spend table.

Its database client downloads a program of its own, which a test with no network cannot do.
"""

import json
from pathlib import Path

from litellm.integrations.custom_logger import CustomLogger
from litellm.proxy.spend_tracking.spend_tracking_utils import get_logging_payload


class Writer(CustomLogger):
    async def async_log_success_event(self, kwargs, response_obj, start_time, end_time):
        rows = {
            "callback.jsonl": kwargs["standard_logging_object"],  # what its S3, GCS and HTTP loggers send
            "spend.jsonl": get_logging_payload(kwargs, response_obj, start_time, end_time),
        }
        for name, row in rows.items():
            with Path(name).open("a") as file:
                file.write(json.dumps(row, default=str) + "\n")


writer = Writer()
