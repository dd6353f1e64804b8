"""`surefoot serve --replicas`. Ray Serve places, routes, checks and restarts; this is the API in front of it."""
