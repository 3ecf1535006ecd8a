"""The user's own code: installed as editable, or copied into the image."""
