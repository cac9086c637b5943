"""`asyncllm serve --replicas`: engines on Ray Serve, behind one endpoint. Nothing here is public."""
