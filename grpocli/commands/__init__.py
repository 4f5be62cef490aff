"""What the command can do: launch a run, print its plan, or grade a file."""
