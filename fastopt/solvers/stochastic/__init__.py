"""The steps and averages of stochastic gradient descent, and of the methods that share them."""
