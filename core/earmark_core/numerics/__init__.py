"""Numerical algorithms shared by the classifiers: k-means, EM, HMM recursions, DTW and gradient descent."""
