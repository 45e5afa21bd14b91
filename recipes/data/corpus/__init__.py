"""Raw documents to a pretraining corpus: cleaned, filtered, free of duplicates and of evaluation text, and mixed."""
