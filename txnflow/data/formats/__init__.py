"""File formats: CSV, JSON, Excel, Parquet and Arrow, read as one table."""
