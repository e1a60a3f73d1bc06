"""From a user's function to a graph, by running it on stand-ins."""
