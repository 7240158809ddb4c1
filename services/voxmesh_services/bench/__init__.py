"""`voxmesh bench`: a load test for any server with OpenAI's API, with simulated playback of each reply."""
