"""What the studies of linked copies share: episodes, cards, questions, trials and measures."""
