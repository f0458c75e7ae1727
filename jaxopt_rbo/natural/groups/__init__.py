"""Groups of structured matrices, each closed under products and inverses."""
