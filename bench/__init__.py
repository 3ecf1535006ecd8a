"""What runs inside an image. It needs only the standard library and torch: Python 3.7+, torch 1.8+."""
