"""Measures how many queries reuse serves from an empty store, and how many of them wrongly.

`grpo-jax bench reuse --stream=NAME` serves one of these streams. The upstream is a stand-in that
returns known calls, not a model.

| Stream | Holds | --data is a folder with | Measured over the last |
|---|---|---|---|
| snips, snips_lower | 13,784 requests, with the intent as the tool | train_*_full.json | 3,000 |
| hwu64 | 11,036 requests to 64 tools | requests.jsonl | 3,000 |
| requests | your own requests | requests.jsonl | third, or 3,000 |
| geoquery | 877 questions for one SQL tool | geography.json | 277 |
| paws | 2,000 pairs of near-identical sentences | dev.tsv | 2,000 |
| drift, noisy_drift | 4,000 requests of four intents, 4,000 of three others | as snips | 2,000 |
| shop | 3,000 generated episodes of several steps | | 1,000 |
| near_misses | 6,000 generated requests, 500 of them probes | | 4,000 |

Each line of requests.jsonl is like {"query": "Wake me at 7", "tool": "alarm", "arguments": {"at":
"7"}}. For HWU64, the tool is `SCENARIO_INTENT`, and the arguments are the annotated entities.
"""
