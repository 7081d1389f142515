"""The `BlobStore` backends on obstore: a directory, and S3."""
