"""From text to batches: reading corpora, tokenizing them into a token store, and cutting that into windows."""
