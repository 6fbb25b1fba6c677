"""Everything that needs no Prefect."""
