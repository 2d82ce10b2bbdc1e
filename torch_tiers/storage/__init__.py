"""Bytes on disk, moved around the page cache. Knows nothing of formats or modules."""

from torch_tiers.storage.buffers import Allocate, pages
from torch_tiers.storage.cache import CacheEntry, Listed, clear_entries, list_entries
from torch_tiers.storage.direct import READ_SLACK_BYTES
from torch_tiers.storage.extent import DiskFile, Extent
from torch_tiers.storage.free_space import check_folder
from torch_tiers.storage.header import MAX_HEADER_BYTES, MAX_TENSORS, Entry, read_safetensors
from torch_tiers.storage.layout import FORMAT_VERSION, stored_bytes
from torch_tiers.storage.scratch import Scratch
from torch_tiers.storage.staging import staged_folder
from torch_tiers.storage.stored import StoredFile
from torch_tiers.storage.temporary import sweep
from torch_tiers.storage.writer import StoredWriter

__all__ = [
    "FORMAT_VERSION",
    "MAX_HEADER_BYTES",
    "MAX_TENSORS",
    "READ_SLACK_BYTES",
    "Allocate",
    "CacheEntry",
    "DiskFile",
    "Entry",
    "Extent",
    "Listed",
    "Scratch",
    "StoredFile",
    "StoredWriter",
    "check_folder",
    "clear_entries",
    "list_entries",
    "pages",
    "read_safetensors",
    "staged_folder",
    "stored_bytes",
    "sweep",
]
