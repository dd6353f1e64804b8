"""`surefoot serve --replicas`. Ray Serve places, routes to, checks and restarts the replicas; a proxy has the API."""
