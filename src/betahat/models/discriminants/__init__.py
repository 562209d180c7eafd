"""Classifiers that model each class's distribution: LDA, QDA and naive Bayes."""
