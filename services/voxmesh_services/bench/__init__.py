"""`voxmesh bench`: load on any server that speaks OpenAI's API, heard as its listeners would hear it."""
