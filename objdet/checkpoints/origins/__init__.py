"""One module per origin, each of which turns a file and its config into a `Recipe`."""
