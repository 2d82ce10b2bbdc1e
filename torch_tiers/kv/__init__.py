"""The KV cache: pages, the adapter to transformers' `Cache`, and the reuse of prefixes."""
