"""What the commands do. A workflow takes a request and returns a result, with no Invoke and no terminal."""
