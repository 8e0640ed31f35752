"""The torchweld command, one file for each subcommand."""
