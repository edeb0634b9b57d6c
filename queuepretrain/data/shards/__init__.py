"""webdataset shards: finding, indexing, streaming and writing them."""
