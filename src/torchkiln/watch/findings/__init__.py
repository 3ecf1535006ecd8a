"""What can be wrong with a job. Each module judges one kind of fault."""
