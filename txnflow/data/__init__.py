"""From the user's source to typed shards, and from those to encoded examples."""
