"""What all searches by values alone share: their space, their protocol, and ask and tell."""
