"""What every layer shares: settings, limits, schemas, chunks and random draws."""
