"""The sliding window and its RocksDB storage."""
