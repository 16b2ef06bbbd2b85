"""Turns text, chats, ids and embeddings into the tokens that an agent is to hold."""
