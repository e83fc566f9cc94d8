"""HTTP: routes, schemas and wire codecs. No arithmetic."""
