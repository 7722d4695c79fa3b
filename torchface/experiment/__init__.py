"""Run a config from its data to its output directory. Nothing here parses arguments or prints."""
