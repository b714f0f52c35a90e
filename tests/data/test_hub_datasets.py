"""The real client, against a loopback server."""

import json

import pytest
from helpers import python, sentences

pytestmark = pytest.mark.slow

READ_THRICE = """
import sys, datasets
from xpos_hf.data import Corpus

datasets.config.STREAMING_READ_SERVER_UNAVAILABLE_RETRY_INTERVAL = 0
corpus = Corpus.open("user/texts", streaming=sys.argv[1] == "True")
print(*(len(list(corpus)) for _ in range(3)))
"""


@pytest.mark.parametrize("streaming", [False, True])
def test_an_outage_is_waited_out_and_only_a_stream_downloads_again(hub, tmp_path, streaming):
    rows = "".join(json.dumps({"text": text}) + "\n" for text in sentences(5))
    hub.repos["user/texts"], hub.outages = [{"train.jsonl": rows.encode()}], 1
    assert python("-c", READ_THRICE, streaming, env=hub.env, cwd=tmp_path).stdout.split() == ["5"] * 3
    downloads = [line for line in hub.requests if line.startswith("GET") and line.endswith("/train.jsonl")]
    assert (len(downloads), hub.outages) == (4 if streaming else 1, 0)
    assert bool(list(tmp_path.rglob("train.jsonl"))) != streaming
