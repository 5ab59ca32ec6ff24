"""Plans for SSH and local pools."""
