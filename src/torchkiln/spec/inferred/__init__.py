"""What a project needs besides its spec, as its README, its Dockerfile and its code show. None of them is run."""
