"""What the models of each class's distribution share: LDA, QDA and naive Bayes."""
