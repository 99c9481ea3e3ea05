"""What each runtime computes in the layers that are not elementwise."""
