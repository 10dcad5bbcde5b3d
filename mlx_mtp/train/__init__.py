"""Training an MTP head on a frozen trunk."""
