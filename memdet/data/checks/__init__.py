"""What `memdet check` and training find out about a dataset before the first step."""
