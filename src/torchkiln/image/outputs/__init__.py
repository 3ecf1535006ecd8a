"""What can be made of an assembled image."""
