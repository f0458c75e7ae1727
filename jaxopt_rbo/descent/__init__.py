"""Single-level parts that work on flat coordinates: step rules, searches and stopping."""
