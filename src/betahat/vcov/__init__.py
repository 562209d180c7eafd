"""Covariances of estimates: classical, robust, clustered, and Newey and West's."""
