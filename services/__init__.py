"""What is run: the command line, training, the service, clusters, reports and the recipes."""
