"""The `voxmesh` command."""
