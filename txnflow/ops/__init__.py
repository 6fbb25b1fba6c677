"""Running models in production: tracking, the registry, promotion, monitoring and cleaning."""
