"""Looking inside a trained run: depth weights, the mixing matrix, dropped layers, rank collapse."""
