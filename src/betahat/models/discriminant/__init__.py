"""Models of each class's distribution: LDA, QDA and naive Bayes."""
