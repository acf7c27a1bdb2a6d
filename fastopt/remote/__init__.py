"""Values that each block of rows keeps on its own worker, and the rounds that add up what the blocks say."""
