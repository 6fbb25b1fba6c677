"""Where a table comes from: local files, buckets, SQL queries and Delta tables."""
