"""The gateway: the mesh's public ports. This file imports nothing, since the CLI uses single modules of it."""
